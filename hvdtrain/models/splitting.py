"""Predicting a structure that is split over the ranks, from each rank's share."""

import logging
import math

import numpy as np
import torch

from hvdtrain.config.schema import Config
from hvdtrain.data.batches import Batch
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.halo import Halo, OwnAtoms, agreed_regions
from hvdtrain.models.potential import Potential, Prediction
from hvdtrain.models.recipe import select_kernels
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import TARGETS

log = logging.getLogger(__name__)


def prepare_to_split(potential: Potential, ranks: Ranks, asked_by: str, cure: str) -> None:
    """Once the kernels are chosen. `asked_by` and `cure` complete the refusal of a model that cannot be split."""
    if not potential.abilities.can_split:
        raise InputError(
            f"{asked_by} splits a structure over the ranks, which exchange features between the layers. The model "
            f"({type(potential.network).__name__}) is a factory's, and has no place for that exchange. {cure}"
        )
    if (
        len(set(ranks.gather(potential.abilities.is_fused))) > 1
    ):  # the two make other exchanges, and would wait for each other
        log.warning("All ranks use plain torch, which is slower, since some do and they share structures.")
        select_kernels(potential, "torch")


def select_kernels_together(potential: Potential, config: Config, ranks: Ranks) -> list[str]:
    """What each rank chose."""
    descriptions = ranks.gather(select_kernels(potential, config.model.kernels))
    if config.training.split_above is not None:
        prepare_to_split(potential, ranks, "training.split_above", "Remove that key.")
    return descriptions


def predict_batch(potential: Potential, batch: Batch, training_frames: bool = False) -> Prediction:
    """The prediction for a batch, which all ranks must ask for together if it is split."""
    if batch.shared_by is None:
        return potential(batch.graph, batch.volumes, training_frames=training_frames)
    (frame,), _, atoms = batch.frames.store.read(batch.frames.rows)
    positions, cell, pbc, given = np.ascontiguousarray(atoms["position"]), frame["cell"], frame["pbc"], batch.graph
    own = agreed_regions(positions, cell, pbc, potential.cutoff, batch.shared_by)
    part = OwnAtoms(positions[own], given.species.cpu().numpy()[own], own)
    inputs = {kind: values.tolist() for kind, values in given.inputs.items()}
    graph = Halo(potential.cutoff, batch.shared_by).graph(part, cell, pbc, given.pair_vectors.dtype, inputs)
    graph = graph.map(lambda tensor: tensor.to(given.species.device))
    return joined(potential(graph, batch.volumes, training_frames=training_frames), graph, len(positions))


def joined(share: Prediction, graph: Graph, atoms: int) -> Prediction:
    """The same on all ranks. The graph's ids must number the atoms from 0.

    A gradient flows only into this rank's share, so the ranks' gradients add up as they do for separate frames.
    """
    assert graph.ghosts is not None
    ids, parts = graph.ghosts.ids.to(share["energy"].device), dict(share)
    for name in filter(is_per_atom, share):
        values = share[name]
        parts[name] = values.new_zeros(atoms, *values.shape[1:]).index_add(0, ids[: len(values)], values)
    flat = torch.cat([part.double().flatten() for part in parts.values()])
    total = flat - flat.detach() + graph.ghosts.exchange.ranks.sum(flat.detach())
    pieces = zip(parts.items(), total.split([math.prod(part.shape) for part in parts.values()]), strict=True)
    return {name: piece.view(part.shape).to(part.dtype) for (name, part), piece in pieces}


def of_own_atoms(share: Prediction, graph: Graph) -> Prediction:
    """With rows only for this rank's atoms, so that no rank holds all. What belongs to the frame is summed."""
    assert graph.ghosts is not None
    exchange, results = graph.ghosts.exchange, dict(share)
    names = [name for name in ("forces", "virials") if name in share]
    rows, widths = torch.cat([share[name].double() for name in names], dim=1), [share[name].shape[1] for name in names]
    rows = rows[: exchange.owned] + exchange.send_home(rows[exchange.owned :])
    results |= zip(names, rows.split(widths, dim=1), strict=True)
    parts = {name: values for name, values in share.items() if not is_per_atom(name)}
    totals = exchange.ranks.sum(torch.cat([part.double().flatten() for part in parts.values()]))  # in one collective
    for (name, part), total in zip(parts.items(), totals.split([part.numel() for part in parts.values()]), strict=True):
        results[name] = total.view(part.shape).to(part.dtype)
    return results


def is_per_atom(name: str) -> bool:
    if name in ("energies", "virials", "core_depths"):
        return True
    return any(target.per_atom and target.name == name for target in TARGETS)
