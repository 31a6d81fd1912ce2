"""A file's tensors, every one of which must be accounted for, and e3nn's ways of laying them out."""

import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.layout import Degrees, Irrep, Path
from hvdtrain.models.importers.refusals import UnreadableError, UnsupportedError, shown, whole_number
from hvdtrain.models.importers.unpickling import Record

Irreps = dict[Irrep, int]
"""The number of channels of each, in the file's order."""


class Weights(Mapping[str, Tensor]):
    """Gives float64, and remembers what it gave."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._used: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name].detach().double()
        if not tensor.isfinite().all():
            raise UnreadableError(f"its weights {name} are not all finite")
        self._used.add(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise UnsupportedError(f"a layout without the weights {name}")
        if (tensor := self[name]).numel() != math.prod(shape) or (tensor.dim() == len(shape) and tensor.shape != shape):
            raise UnsupportedError(f"weights {name} of shape {tuple(tensor.shape)} where its settings give {shape}")
        return tensor.reshape(shape)

    def blocks(self, name: str, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """e3nn keeps all of a module's weights in one vector."""
        sizes = list(map(math.prod, shapes))
        parts = self.take(name, sum(sizes)).split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def linear(self, name: str, inputs: Irreps, outputs: Irreps, *between: int) -> dict[Irrep, Tensor]:
        """The matrices of an equivariant linear map, with its normalisation. A product with scalars has their number
        `between` the inputs and the outputs."""
        shapes = {irrep: (width, *between, outputs[irrep]) for irrep, width in inputs.items() if irrep in outputs}
        blocks = zip(shapes, self.blocks(name, list(shapes.values())), strict=True)
        return {irrep: block / math.sqrt(math.prod(block.shape[:-1])) for irrep, block in blocks}

    def sign(self, product: str, degrees: Degrees) -> int:
        """Of a tensor product's Clebsch–Gordan coefficients, against ours. It depends on the version of e3nn."""
        if 0 in degrees:  # those are the same everywhere, and are not stored
            return 1
        ours = torch.from_numpy(clebsch_gordan(degrees)) / math.sqrt(2 * degrees[2] + 1)
        theirs = self.take(f"{product}._compiled_main_left_right._w3j_{'_'.join(map(str, degrees))}", *ours.shape)
        sign = 1 if (ours * theirs).sum() > 0 else -1
        if not torch.allclose(sign * ours, theirs, rtol=0, atol=1e-6):
            raise UnsupportedError(f"Clebsch–Gordan coefficients for the degrees {degrees} that are not e3nn's")
        return sign

    def require_all_used(self) -> None:
        """But for e3nn's masks, and its coefficients for paths that cannot reach the energy."""
        for name, tensor in self._tensors.items():
            if name not in self._used and tensor.numel() and not re.search(r"\.(output_mask|_w3j_[\d_]+)$", name):
                raise UnsupportedError(f"the weights {shown(name)}")


def read_irreps(given: Any) -> Irreps:
    """From text such as 128x0e + 64x1o, or from the record of e3nn's object."""
    if isinstance(given, Record):
        entries = [entry.arguments[0] if len(entry.arguments) == 1 else entry.arguments for entry in given.arguments[0]]
        pairs = [(width, own.arguments[0] if len(own.arguments) == 1 else own.arguments) for width, own in entries]
        given = "+".join(f"{width:d}x{degree:d}{'o' if parity < 0 else 'e'}" for width, (degree, parity) in pairs)
    irreps: Irreps = {}
    for term in given.split("+"):
        match = re.fullmatch(r"\s*(?:(\d+)x)?(\d+)([eo])\s*", term)
        if not match or (irrep := Irrep(int(match[2]), match[3] == "o")) in irreps:
            raise UnsupportedError(f"the irreps {shown(given)}")
        whole_number("the degree of its features", irrep.degree, most=3, least=0)
        irreps[irrep] = whole_number("the number of channels", int(match[1] or 1), most=4096)
    return irreps


def e3nn_order(irrep: Irrep) -> tuple[int, bool]:
    return irrep.degree, not irrep.odd


def product_paths(sources: Irreps, l_max: int, targets: Container[Irrep], mirrors: bool = True) -> list[Path]:
    """By source, then harmonic, then target. Without `mirrors`, all harmonics count as even."""
    return [
        Path(source, harmonic, target)
        for source in sources
        for harmonic in range(l_max + 1)
        for degree in range(abs(source.degree - harmonic), source.degree + harmonic + 1)
        if (target := Irrep(degree, source.odd != (mirrors and harmonic % 2 == 1))) in targets
    ]
