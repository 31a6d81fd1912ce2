"""`hvdtrain select`: frames that the models are unsure of, and that are unlike each other."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hvdtrain.config.schema import Config
from hvdtrain.data import diagnosis
from hvdtrain.data.heads import chosen_head
from hvdtrain.data.requirements import require_known_elements
from hvdtrain.data.states import require_known_states
from hvdtrain.data.store.cache import DataCache
from hvdtrain.data.store.prepared import ELEMENT_SLOTS, FrameSet
from hvdtrain.evaluation.committee import FORCE_SPREAD_PER_DEPTH, core_depths, force_spread
from hvdtrain.evaluation.copied_frames import copy_frames
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.evaluation.predicting import own_batches
from hvdtrain.kernels.choosing import summarise_ranks
from hvdtrain.models.recipe import select_kernels
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.runtime.text import counted

log = logging.getLogger(__name__)

_DESCRIPTOR = 64  # numbers for each frame
_ATOMS_THAT_COUNT = 10  # the least certain of a frame, so that a defect is not lost in a large cell
_FORCE_AT_REST = 0.1  # eV/Å; or one model would never pick a relaxed structure, however new
_MOST_LABELLED = 10_000


class Member(NamedTuple):
    """One model of the committee, with the head that it is to use."""

    model: SavedModel
    head: str

    @classmethod
    def of(cls, model: SavedModel, name: str, head: str | None) -> "Member":
        return cls(model, chosen_head(model.recipe.heads, head, name, "--head"))


def select(
    members: Sequence[Member], config: Config, labelled: Sequence[str], count: int, output: Path, ranks: Ranks
) -> None:
    """Write the `count` frames of `config.data.train` that are most worth labelling to `output`.

    Frames in the files `labelled`, and those like them, are avoided. All ranks must call this together.
    """
    if ranks.is_writer:
        _require_new(output)
    _require_different(members)
    cache = DataCache(config.data, members[0].model.recipe.cutoff, ranks)
    if labelled:
        cache.compare(labelled)  # before any store is built
    pool = cache.open(config.data.train).frames()
    labelled_frames = cache.open(labelled).frames() if labelled else pool[:0]
    for warning in diagnosis.about_files([pool.store]):
        log.warning("%s", warning)
    for member in members:
        for frames in (pool, labelled_frames):
            require_known_elements(frames, member.model.recipe.elements)
            frames.store.assign_heads([member.head] * len(frames.store.paths))
            require_known_states(frames, member.model.recipe.states)
    pool = _without_repeats(pool, labelled_frames, count)

    judge = _Judge(members, config, ranks)
    if len(members) == 1:
        log.info("One model has no spread, so the size of its forces stands for its uncertainty.")
    uncertainty, descriptors = judge(pool)
    labelled_descriptors = descriptors[:0]
    if len(labelled_frames):
        _, labelled_descriptors = judge(labelled_frames.sample(_MOST_LABELLED))
    if not ranks.is_writer:
        return
    picks = farthest_first(uncertainty, descriptors, labelled_descriptors, count)
    copy_frames(pool[picks], [{"uncertainty": f"{value:.5g}"} for value in uncertainty[picks]], config.data, output)
    log.info(
        "Wrote %s of %s to %s. Their median uncertainty is %.3g eV/Å, and that of all is %.3g.",
        f"{len(picks):,}",
        counted(len(pool), "frame"),
        output,
        np.median(uncertainty[picks]),
        np.median(uncertainty),
    )


def farthest_first(uncertainty: np.ndarray, descriptors: np.ndarray, known: np.ndarray, count: int) -> np.ndarray:
    """Return the places of up to `count` frames, in the order in which they were picked.

    Each pick has the largest product of its uncertainty and its distance to the nearest known or picked frame.
    """
    points = torch.from_numpy(descriptors)
    nearest = torch.full((len(points),), torch.inf)
    if len(known):
        nearest = torch.cat([torch.cdist(part, torch.from_numpy(known)).amin(1) for part in points.split(2000)])
    picks: list[int] = []
    for _ in range(min(count, len(points))):
        has_distances = bool(picks) or len(known) > 0
        scores = uncertainty * nearest.numpy() if has_distances else uncertainty.copy()
        scores[picks] = -1
        picks.append(int(scores.argmax()))
        nearest = nearest.minimum((points - points[picks[-1]]).norm(dim=1))
    return np.array(picks)


class _Judge:
    """The committee's models, which give each frame an uncertainty and a descriptor.

    A frame is in the same batch, and so has the same rounding, on any number of ranks.
    """

    def __init__(self, members: Sequence[Member], config: Config, ranks: Ranks) -> None:
        self._heads = [member.head for member in members]
        self._ranks = ranks
        self._max_edges = config.training.max_edges
        models = [replace(model, recipe=replace(model.recipe, dtype=config.dtype)) for model, _ in members]
        self._builders = [model.recipe.batch_builder(ranks, None) for model in models]
        self._potentials = [model.build().to(ranks.device).requires_grad_(False) for model in models]
        for potential in self._potentials:
            summarise_ranks(ranks.gather(select_kernels(potential, config.model.kernels)))

    def __call__(self, frames: FrameSet) -> tuple[np.ndarray, np.ndarray]:
        """Return the uncertainties (frames,) in eV/Å and the descriptors (frames, numbers), on all ranks."""
        results = np.zeros((len(frames), 2 + _DESCRIPTOR), np.float32)
        parts = own_batches(frames, self._builders[0], self._ranks, self._max_edges)
        with Progress("Judging frames", len(parts), self._ranks.size) as progress:
            for part in parts:
                with explained_memory([part], self._ranks.device):
                    results[np.searchsorted(frames.rows, part.rows)] = self._of_batch(part)
                progress.advance()
        results = self._ranks.sum(torch.from_numpy(results).to(self._ranks.device)).cpu().numpy()
        failed_rows = frames.rows[~np.isfinite(results).all(1)]
        if len(failed_rows):
            frame = frames.store.locate(failed_rows[0])
            raise InputError(f"{frame}: a model gives NaN or infinity. Check that frame, or remove it.")
        uncertainty, depths, descriptors = results[:, 0], results[:, 1], results[:, 2:]
        return _with_core_on_top(uncertainty, depths > 0), np.ascontiguousarray(descriptors)

    def _of_batch(self, frames: FrameSet) -> np.ndarray:
        """Return a row for each frame: its uncertainty, its depth in the repulsive core, and its descriptor."""
        predictions = self._predictions(frames)
        depths = core_depths(predictions)
        doubts = _force_doubts(np.array([member["forces"] for member in predictions]))
        doubts += FORCE_SPREAD_PER_DEPTH * depths
        features = np.hstack([member["features"] for member in predictions])
        descriptors = _atom_descriptors(features, frames.store.numbers[frames.store.atom_rows(frames.rows)])

        ends = np.cumsum(frames.column("atoms"))[:-1]
        uncertainty = [_frame_uncertainty(atoms) for atoms in np.split(doubts, ends)]
        frame_depths = [atoms.sum() for atoms in np.split(depths, ends)]
        frame_descriptors = [atoms.mean(0) for atoms in np.split(descriptors, ends)]
        return np.column_stack([uncertainty, frame_depths, frame_descriptors])

    def _predictions(self, frames: FrameSet) -> list[dict[str, np.ndarray]]:
        """Return each member's prediction for one batch, with the atoms' features and their depths in the core."""
        predictions = []
        for potential, build, head in zip(self._potentials, self._builders, self._heads, strict=True):
            frames.store.assign_heads([head] * len(frames.store.paths))
            prediction = potential(build(frames).to(self._ranks.device).graph, features=True, core_depths=True)
            predictions.append({name: values.double().cpu().numpy() for name, values in prediction.items()})
        return predictions


def _force_doubts(forces: np.ndarray) -> np.ndarray:
    """Return each atom's spread of the forces (models, atoms, 3) or, for one model, the size of its force."""
    if len(forces) > 1:
        return force_spread(forces)
    return np.linalg.norm(forces[0], axis=1) + _FORCE_AT_REST


def _frame_uncertainty(doubts: np.ndarray) -> float:
    """Return the root mean square doubt of a frame's least certain atoms."""
    return np.sqrt(np.square(np.sort(doubts)[-_ATOMS_THAT_COUNT:]).mean())


def _atom_descriptors(features: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return a fixed random projection of the atoms' features.

    Each element has its own random signs, so a frame's mean keeps the elements' means apart.
    """
    random = np.random.RandomState(0)
    width = features.shape[1]
    signs = random.choice([-1.0, 1.0], (ELEMENT_SLOTS, width))
    return (features * signs[numbers]) @ random.normal(size=(width, _DESCRIPTOR))


def _with_core_on_top(uncertainty: np.ndarray, is_in_core: np.ndarray) -> np.ndarray:
    """Return the uncertainties, with those in the repulsive core at one to two times the largest other one.

    Those frames keep their order. Without the upper bound, their near twins would be picked before any other frame.
    """
    largest = uncertainty[~is_in_core].max(initial=0)
    if not largest:
        return uncertainty
    return np.where(is_in_core, largest * (1 + uncertainty / (uncertainty + largest)), uncertainty)


def _require_different(members: Sequence[Member]) -> None:
    """Refuse a committee whose models are all the same."""
    first, *others = (member.model.weights for member in members)

    def is_first(weights: Mapping[str, torch.Tensor]) -> bool:
        return weights.keys() == first.keys() and all(torch.equal(weights[name], first[name]) for name in first)

    if others and all(map(is_first, others)):
        raise InputError(
            "The models all have the same weights, so they would agree on every frame. Train them with different "
            "seeds, or give only one."
        )


def _without_repeats(pool: FrameSet, labelled_frames: FrameSet, count: int) -> FrameSet:
    """Return the frames of the pool that neither repeat an earlier one nor are labelled already."""
    _, first_places = np.unique(pool.identities(), return_index=True)
    distinct = pool[np.sort(first_places)]
    new = distinct[~distinct.is_among(labelled_frames)]
    if not len(new):
        raise InputError(f"{pool.store.paths[0]} has no frame to pick that is not labelled already. Give other files.")
    if len(new) < len(pool):
        log.info("Passing over %s that repeat others or are labelled.", counted(len(pool) - len(new), "frame"))
    if len(new) < count:
        log.warning(
            "--count is %d, but the files have only %s to pick. All are taken.", count, counted(len(new), "frame")
        )
    return new


def _require_new(output: Path) -> None:
    """Refuse an output that cannot be written or is not empty.

    Not even earlier picks are replaced, since they may have been labelled in place.
    """
    if not output.parent.is_dir():
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if output.exists() and (not output.is_file() or output.stat().st_size):
        raise InputError(f"The picks would overwrite {output}. Choose another name, or remove it.")
