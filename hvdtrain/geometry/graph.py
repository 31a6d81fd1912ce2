"""What a model sees: a batch of frames as one graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.runtime.exchange import Exchange
from hvdtrain.targets import CHARGE, HEAD, INPUTS, SPIN, FrameInput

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
    frame_size: int  # the atoms of all ranks together
    ids: Tensor | None = None  # each own atom's and ghost's place in the whole frame, if the ranks know that


@dataclass(frozen=True)
class Graph:
    """A batch of frames, in which every pair of neighbours gives two edges, one in each direction.

    `species`, `batch`, `edge_index`, `edge_vectors`, `charge` and `spin` are promised to users' models. Forces and
    stress are derivatives with respect to `pair_vectors`, from which the edges follow on demand.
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
        index = np.concatenate([frame.atoms + start for frame, start in zip(pairs, starts, strict=True)])
        all_species = np.concatenate(species).astype(np.int64)
        present_species, present_index = np.unique(all_species, return_inverse=True)
        return cls(
            species=torch.from_numpy(all_species),
            batch=torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)),
            pair_index=torch.from_numpy(np.ascontiguousarray(index.T)),
            pair_vectors=torch.from_numpy(np.concatenate([frame.vectors for frame in pairs])).to(dtype),
            frames=len(sizes),
            present_species=torch.from_numpy(present_species),
            present_index=torch.from_numpy(present_index),
            inputs=_input_tensors(inputs or {}),
            ghosts=ghosts,
        )

    @cached_property
    def edge_index(self) -> Tensor:
        """The atoms of each edge, (2, edges). Row 0 sends to row 1."""
        return torch.cat([self.pair_index, self.pair_index.flip(0)], dim=1)

    @cached_property
    def edge_vectors(self) -> Tensor:
        """The vector from each edge's sender to its receiver, (edges, 3)."""
        return torch.cat([self.pair_vectors, -self.pair_vectors])

    def input_by_atom(self, frame_input: FrameInput) -> Tensor:
        """Return the value that each atom's frame has for this input, (atoms,)."""
        if frame_input not in self.inputs:
            return torch.full_like(self.batch, frame_input.default)
        return self.inputs[frame_input].index_select(0, self.batch)

    @cached_property
    def atom_heads(self) -> Tensor:
        """The head of each atom's frame, (atoms,)."""
        return self.input_by_atom(HEAD)

    @property
    def charge(self) -> Tensor:
        """The total charge of each atom's frame, (atoms,), or 0 if the model's training frames had only one state."""
        return self.input_by_atom(CHARGE)

    @property
    def spin(self) -> Tensor:
        """The spin multiplicity of each atom's frame, (atoms,), or 0 likewise or if those frames stated none."""
        return self.input_by_atom(SPIN)

    @property
    def frame_sizes(self) -> Tensor | int:
        """The number of atoms in each atom's frame, (atoms,), or one number for a split frame."""
        if self.ghosts is not None:
            return self.ghosts.frame_size
        sizes = self.batch.new_zeros(self.frames).index_add_(0, self.batch, torch.ones_like(self.batch))
        return sizes.index_select(0, self.batch)

    @cached_property
    def pair_species(self) -> Tensor:
        """The species of the two atoms of each pair, (2, pairs)."""
        ghosts = [] if self.ghosts is None else [self.ghosts.species.to(self.species.device)]
        return torch.cat([self.species, *ghosts]).index_select(0, self.pair_index.flatten()).view(self.pair_index.shape)

    @property
    def atoms_with_ghosts(self) -> int:
        return len(self.species) + (0 if self.ghosts is None else len(self.ghosts.species))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Graph":
        """Return the same graph with `change` applied to each tensor, such as a move to another device."""
        changed: dict[str, Any] = {}
        for member in fields(self):
            value = getattr(self, member.name)
            if isinstance(value, Tensor):
                changed[member.name] = change(value)
        inputs = {frame_input: change(values) for frame_input, values in self.inputs.items()}
        return replace(self, **changed, inputs=inputs)


def _input_tensors(inputs: Inputs) -> dict[FrameInput, Tensor]:
    """Convert the inputs to tensors. One that is not in the table is refused, since no model would look it up."""
    tensors = {}
    for frame_input, values in inputs.items():
        if frame_input not in INPUTS:
            raise ValueError(f"{frame_input} is not in hvdtrain.targets.INPUTS. Add it there.")
        tensors[frame_input] = torch.from_numpy(np.array(values, np.int64))
    return tensors
