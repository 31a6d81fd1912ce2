"""Predicting a structure that is split over the ranks, from each rank's share."""

import logging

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


def require_splittable(potential: Potential, asked_by: str, cure: str) -> None:
    """Refuse a model that cannot be split. `asked_by` and `cure` complete the message."""
    if not potential.abilities.can_split:
        raise InputError(
            f"{asked_by} splits a structure over the ranks, which exchange features between the layers. The model "
            f"({type(potential.network).__name__}) is a factory's, and has no place for that exchange. {cure}"
        )


def prepare_to_split(potential: Potential, ranks: Ranks, asked_by: str, cure: str) -> None:
    """Refuse a model that cannot be split, and make all ranks use the same kind of kernels, which were chosen."""
    require_splittable(potential, asked_by, cure)
    # Fused kernels and plain torch make different exchanges, and would wait for each other.
    if len(set(ranks.gather(potential.abilities.is_fused))) > 1:
        log.warning("All ranks use plain torch, which is slower, since some do and they share structures.")
        select_kernels(potential, "torch")


def select_kernels_together(potential: Potential, config: Config, ranks: Ranks) -> list[str]:
    """Choose the kernels on all ranks, and return each rank's description of its choice."""
    descriptions = ranks.gather(select_kernels(potential, config.model.kernels))
    if config.training.split_above is not None:
        prepare_to_split(potential, ranks, "training.split_above", "Remove that key.")
    return descriptions


def predict_batch(potential: Potential, batch: Batch, training_frames: bool = False) -> Prediction:
    """Return the prediction for a batch. If it is split, all ranks must call this together."""
    if batch.shared_by is None:
        return potential(batch.graph, batch.volumes, training_frames=training_frames)
    (frame,), _, atoms = batch.frames.store.read(batch.frames.rows)
    positions = np.ascontiguousarray(atoms["position"])
    cell, pbc = frame["cell"], frame["pbc"]
    species = batch.graph.species
    ids = agreed_regions(positions, cell, pbc, potential.cutoff, batch.shared_by)
    region = OwnAtoms(positions[ids], species.cpu().numpy()[ids], ids)
    inputs = {name: values.tolist() for name, values in batch.graph.inputs.items()}
    graph = Halo(potential.cutoff, batch.shared_by).graph(region, cell, pbc, batch.graph.pair_vectors.dtype, inputs)
    graph = graph.map(lambda tensor: tensor.to(species.device))
    share = potential(graph, batch.volumes, training_frames=training_frames)
    return joined(share, graph, batch.shared_by)


def joined(share: Prediction, graph: Graph, ranks: Ranks) -> Prediction:
    """Return the prediction for the whole frame on every rank, from each rank's share of it.

    The graph's ids must number the atoms from 0. A gradient flows only into this rank's share, so the ranks' gradients
    add up as they do for separate frames.
    """
    assert graph.ghosts is not None and graph.ghosts.ids is not None
    atoms = graph.ghosts.frame_size
    ids = graph.ghosts.ids.to(share["energy"].device)
    parts = dict(share)
    for name in filter(is_per_atom, share):
        values = share[name]
        parts[name] = values.new_zeros(atoms, *values.shape[1:]).index_add(0, ids[: len(values)], values)
    flat = _flattened(parts)
    total = flat - flat.detach() + ranks.sum(flat.detach())
    return _unflattened(total, parts)


def of_own_atoms(share: Prediction, graph: Graph) -> Prediction:
    """Return a rank's share without rows for ghosts. They are added to their atoms', on the ranks that own those."""
    assert graph.ghosts is not None
    exchange = graph.ghosts.exchange
    names = [name for name in ("forces", "virials") if name in share]
    widths = [share[name].shape[1] for name in names]
    rows = torch.cat([share[name].double() for name in names], dim=1)
    rows = rows[: exchange.owned] + exchange.send_home(rows[exchange.owned :])
    return share | dict(zip(names, rows.split(widths, dim=1), strict=True))


def is_per_atom(name: str) -> bool:
    """Return whether the entry of a prediction with this name has a row for each atom."""
    if name in ("energies", "virials", "core_depths"):
        return True
    return any(target.per_atom and target.name == name for target in TARGETS)


def _flattened(prediction: Prediction) -> torch.Tensor:
    """Return all values of a prediction in one float64 vector, which one collective can sum."""
    return torch.cat([values.double().flatten() for values in prediction.values()])


def _unflattened(flat: torch.Tensor, like: Prediction) -> Prediction:
    """Return the values of a vector as a prediction with the names, shapes and dtypes of another."""
    sections = flat.split([values.numel() for values in like.values()])
    prediction = {}
    for (name, values), section in zip(like.items(), sections, strict=True):
        prediction[name] = section.view(values.shape).to(values.dtype)
    return prediction
