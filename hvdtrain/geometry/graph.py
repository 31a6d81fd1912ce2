"""What a model sees: a batch of frames as one graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.runtime.exchange import Exchange
from hvdtrain.targets import HEAD, FrameInput

# For each input that a model uses, the value of each frame.
Inputs = Mapping[FrameInput, Sequence[int] | np.ndarray]


class Pairs(NamedTuple):
    """One frame's pairs of atoms within the cutoff, each listed once."""

    atoms: np.ndarray  # (pairs, 2); an atom can pair with its own periodic image
    vectors: np.ndarray  # (pairs, 3), from the first atom to the second


class Ghosts(NamedTuple):
    """The other ranks' atoms that this rank's part of a split frame can see. Pairs number them after its own."""

    exchange: Exchange
    species: Tensor
    ids: Tensor  # of its own atoms and then of the ghosts, the same for an atom on every rank


@dataclass(frozen=True)
class Graph:
    """Every pair of neighbours gives two edges, one in each direction.

    `species`, `batch`, `edge_index` and `edge_vectors` are promised to users' models. Forces and stress
    are derivatives with respect to `pair_vectors`, from which the edges follow on demand.
    """

    species: Tensor  # (atoms,), indices into the model's elements
    batch: Tensor  # (atoms,), the frame of each atom, ascending
    pair_index: Tensor  # (2, pairs), frame by frame
    pair_vectors: Tensor  # (pairs, 3), from the atom in row 0 to the atom in row 1
    frames: int
    # Finding these on a GPU would make the host wait for it.
    present_species: Tensor  # the distinct values of `species`, ascending; padding repeats the first
    present_index: Tensor  # (atoms,), where each atom's species is in `present_species`
    inputs: Mapping[FrameInput, Tensor] = field(default_factory=dict)  # (frames,) each, or absent for its default
    ghosts: Ghosts | None = None

    @classmethod
    def join(
        cls,
        species: Sequence[np.ndarray],
        pairs: Sequence[Pairs],
        dtype: torch.dtype,
        inputs: Inputs | None = None,
        ghosts: Ghosts | None = None,
    ) -> "Graph":
        """The graph of some frames, from each one's species and pairs. Every graph is built here."""
        sizes = [len(frame) for frame in species]
        starts = np.cumsum([0, *sizes[:-1]])
        index = np.concatenate([p.atoms + start for p, start in zip(pairs, starts, strict=True)])
        all_species = np.concatenate(species).astype(np.int64)
        present_species, present_index = np.unique(all_species, return_inverse=True)
        return cls(
            species=torch.from_numpy(all_species),
            batch=torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)),
            pair_index=torch.from_numpy(np.ascontiguousarray(index.T)),
            pair_vectors=torch.from_numpy(np.concatenate([p.vectors for p in pairs])).to(dtype),
            frames=len(sizes),
            present_species=torch.from_numpy(present_species),
            present_index=torch.from_numpy(present_index),
            inputs={kind: torch.from_numpy(np.array(values, np.int64)) for kind, values in (inputs or {}).items()},
            ghosts=ghosts,
        )

    @cached_property
    def edge_index(self) -> Tensor:
        """(2, edges). Row 0 sends to row 1."""
        return torch.cat([self.pair_index, self.pair_index.flip(0)], dim=1)

    @cached_property
    def edge_vectors(self) -> Tensor:
        """(edges, 3), from the sender to the receiver."""
        return torch.cat([self.pair_vectors, -self.pair_vectors])

    def input_by_atom(self, kind: FrameInput) -> Tensor:
        """(atoms,), the value that each atom's frame has for this input."""
        if kind not in self.inputs:
            return torch.full_like(self.batch, kind.default)
        return self.inputs[kind].index_select(0, self.batch)

    @cached_property
    def atom_heads(self) -> Tensor:
        """(atoms,), the head of each atom's frame."""
        return self.input_by_atom(HEAD)

    @cached_property
    def pair_species(self) -> Tensor:
        """(2, pairs)"""
        ghosts = [] if self.ghosts is None else [self.ghosts.species.to(self.species.device)]
        return torch.cat([self.species, *ghosts])[self.pair_index]

    @property
    def atoms_with_ghosts(self) -> int:
        return len(self.species) + (0 if self.ghosts is None else len(self.ghosts.species))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Graph":
        """The same graph with `change` applied to each tensor, such as a move to another device."""
        values = {member.name: getattr(self, member.name) for member in fields(self)}
        changed: dict[str, Any] = {k: change(v) for k, v in values.items() if isinstance(v, Tensor)}
        return replace(self, **changed, inputs={kind: change(values) for kind, values in self.inputs.items()})
