"""A file's tensors, every one of which must be accounted for, and e3nn's ways of laying them out."""

import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.layout import Degrees, Irrep, Path
from hvdtrain.models.importers.refusals import UnreadableError, UnsupportedError, checked_degree, shown, whole_number
from hvdtrain.models.importers.unpickling import Record

Irreps = dict[Irrep, int]
"""The number of channels of each irrep, in the file's order."""

_OPPOSITE_IN_E3NN = {
    (1, 1, 2), (1, 2, 2), (1, 2, 3), (1, 3, 3), (2, 1, 3), (2, 2, 1),
    (2, 2, 2), (2, 3, 2), (2, 3, 3), (3, 2, 3), (3, 3, 1), (3, 3, 2),
}  # fmt: skip


class Weights(Mapping[str, Tensor]):
    """The tensors of a file. It gives copies in float64, and remembers which have been used."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._used: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name].detach().to(torch.float64, copy=True)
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
        """Return a tensor in the shape that the settings give it, or refuse it if it cannot have that shape."""
        if name not in self:
            raise UnsupportedError(f"a layout without the weights {name}")
        tensor = self[name]
        has_other_axes = tensor.dim() == len(shape) and tensor.shape != shape
        if tensor.numel() != math.prod(shape) or has_other_axes:
            raise UnsupportedError(f"weights {name} of shape {tuple(tensor.shape)} where its settings give {shape}")
        return tensor.reshape(shape)

    def blocks(self, name: str, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """Return the blocks with these shapes from the one vector in which e3nn keeps a module's weights."""
        sizes = list(map(math.prod, shapes))
        parts = self.take(name, sum(sizes)).split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    def linear(self, name: str, inputs: Irreps, outputs: Irreps, *between: int) -> dict[Irrep, Tensor]:
        """Return the matrices of an equivariant linear map, with its normalisation.

        A product with scalars has their number `between` the inputs and the outputs.
        """
        shapes = {irrep: (width, *between, outputs[irrep]) for irrep, width in inputs.items() if irrep in outputs}
        blocks = zip(shapes, self.blocks(name, list(shapes.values())), strict=True)
        return {irrep: block / math.sqrt(math.prod(block.shape[:-1])) for irrep, block in blocks}

    def sign(self, product: str, degrees: Degrees) -> int:
        """Return the sign of a tensor product's Clebsch–Gordan coefficients against ours.

        It depends on the version of e3nn.
        """
        if 0 in degrees:  # those are the same everywhere, and are not stored
            return 1
        ours = torch.from_numpy(clebsch_gordan(degrees)) / math.sqrt(2 * degrees[2] + 1)
        theirs = self.take(f"{product}._compiled_main_left_right._w3j_{'_'.join(map(str, degrees))}", *ours.shape)
        sign = 1 if (ours * theirs).sum() > 0 else -1
        if not torch.allclose(sign * ours, theirs, rtol=0, atol=1e-6):
            raise UnsupportedError(f"Clebsch–Gordan coefficients for the degrees {degrees} that are not e3nn's")
        return sign

    def require_all_used(self, unread: str = "") -> None:
        """Refuse a file with a tensor that was never used, since it may change the model's results.

        Exempt are e3nn's masks, its coefficients for paths that cannot reach the energy, and the pattern `unread`.
        """
        for name, tensor in self._tensors.items():
            is_constant = re.fullmatch(rf".*\.(output_mask|_w3j_[\d_]+)|{unread}", name)
            if name not in self._used and tensor.numel() and not is_constant:
                raise UnsupportedError(f"the weights {shown(name)}")


def irreps_entries(irreps: str | Record) -> list[tuple[Irrep, int]]:
    """Return each irrep with its channels, from text such as 128x0e + 64x1o or from the record of e3nn's object."""
    terms = _terms_of_record(irreps) if isinstance(irreps, Record) else _terms_of_text(irreps)
    entries = []
    for width, degree, parity in terms:
        irrep = Irrep(checked_degree(degree), parity < 0)
        entries.append((irrep, whole_number("channels", width, most=4096)))
    return entries


def _terms_of_record(irreps: Record) -> Iterator[tuple[int, int, int]]:
    for term in irreps.arguments[0]:
        width, irrep = _tuple_fields(term)
        degree, parity = _tuple_fields(irrep)
        yield width, degree, parity


def _tuple_fields(record: Record) -> Any:
    """Return the fields of a subclass of tuple, which a pickle passes either as one argument or one by one."""
    return record.arguments[0] if len(record.arguments) == 1 else record.arguments


def _terms_of_text(irreps: str) -> Iterator[tuple[int, int, int]]:
    text = irreps.replace(" ", "")
    if not re.fullmatch(r"(\d+x)?\d+[eo](\+(\d+x)?\d+[eo])*", text):
        raise UnsupportedError(f"the irreps {shown(irreps)}")
    for width, degree, parity in re.findall(r"(?:(\d+)x)?(\d+)([eo])", text):
        yield int(width or 1), int(degree), -1 if parity == "o" else 1


def read_irreps(stored: str | Record) -> Irreps:
    """Return the channels of each irrep, and refuse a list in which an irrep comes twice."""
    entries = irreps_entries(stored)
    irreps = dict(entries)
    if len(irreps) < len(entries):
        text = " + ".join(f"{width}x{irrep}" for irrep, width in entries)
        raise UnsupportedError(f"the irreps {text:.200}")
    return irreps


def present_e3nn_sign(degrees: Degrees) -> int:
    """The sign of the Clebsch–Gordan coefficients of e3nn 0.5 and later, against ours."""
    return -1 if degrees in _OPPOSITE_IN_E3NN else 1


def e3nn_order(irrep: Irrep) -> tuple[int, bool]:
    """Return the key that sorts irreps as e3nn does: by degree, and the odd one first."""
    return irrep.degree, not irrep.odd


def product_paths(sources: Irreps, l_max: int, targets: Container[Irrep], mirrors: bool = True) -> list[Path]:
    """Return the paths of a convolution, ordered by source, then harmonic, then target.

    Without `mirrors`, all harmonics count as even.
    """
    paths = []
    for source in sources:
        for harmonic in range(l_max + 1):
            flips_parity = mirrors and harmonic % 2 == 1
            for degree in range(abs(source.degree - harmonic), source.degree + harmonic + 1):
                target = Irrep(degree, odd=source.odd != flips_parity)
                if target in targets:
                    paths.append(Path(source, harmonic, target))
    return paths
