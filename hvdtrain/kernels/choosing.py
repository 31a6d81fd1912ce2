"""Chooses between the fused kernels and plain torch, and trusts the kernels only after comparing the two."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from hvdtrain.kernels import passes, reference
from hvdtrain.kernels.build import KernelsUnavailable
from hvdtrain.kernels.c_kernels import CKernels
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.layout import Degrees, Layout
from hvdtrain.kernels.reference import Neighbours
from hvdtrain.kernels.triton_kernels import TritonKernels
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.precision import full_float32

log = logging.getLogger(__name__)

Mode = Literal["auto", "fused", "torch"]

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-10}  # of the largest value in a result
_SPREADS = {"product": 0.1, "density": 0.05}  # of the trial's weights
_BECAUSE = ", because: "  # only one rank logs, so the reason for a fallback travels in its description


def summarise_ranks(descriptions: Sequence[str]) -> str:
    """The kernels of all ranks in a few words. Warns of each fallback whose reason rank 0 has not given itself."""
    for description in dict.fromkeys(descriptions):
        if description != descriptions[0] and (reason := description.partition(_BECAUSE)[2]):
            ranks = ", ".join(str(rank) for rank, other in enumerate(descriptions) if other == description)
            log.warning("On rank %s, the fused kernels are unavailable and plain torch is used. %s", ranks, reason)
    return " and ".join(dict.fromkeys(description.partition(_BECAUSE)[0] for description in descriptions))


def select_kernels(
    mode: Mode, layout: Layout, coefficients: Mapping[Degrees, Tensor], like: Tensor, training: bool = True
) -> tuple[GeneratedKernels | None, str]:
    """Kernels for the dtype and device of `like`, or None for plain torch, and a description of the choice."""
    if mode == "torch":
        return None, "plain torch"
    try:
        if like.device.type not in ("cpu", "cuda") or like.dtype not in _TOLERANCES:
            raise KernelsUnavailable(
                f"They run in float32 or float64 on a CPU or a CUDA GPU, and the model is {like.dtype} on "
                f"{like.device}. Set `kernels: torch` for this model."
            )
        fused = (CKernels if like.is_cpu else TritonKernels)(layout, coefficients, like.dtype)
        if like.is_cuda:
            log.info("Checking the Triton kernels. For a new model shape, compiling them can take a few minutes.")
        with torch.autocast(like.device.type, enabled=False):
            check_against_reference(fused, coefficients, like.device, training)
    except KernelsUnavailable as reason:
        if mode == "fused":
            raise InputError(f"`kernels: fused` is set, but the fused kernels are unavailable. {reason}") from None
        log.warning("Using plain torch, which is slower, as the fused kernels are unavailable. %s", reason)
        return None, f"plain torch{_BECAUSE}{reason}"
    return fused, fused.description


def _both_ends(failure: Exception) -> str:
    """CUDA names the cause first, and Triton's compiler last."""
    text = " ".join(str(failure).split()).rstrip(".")
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


@full_float32()
@torch.inference_mode(False)
@torch.enable_grad()
def check_against_reference(
    fused: GeneratedKernels,
    coefficients: Mapping[Degrees, Tensor],
    device: torch.device | str = "cpu",
    training: bool = True,
) -> None:
    """On a small random network: what molecular dynamics calls and, if `training`, what a step calls."""
    # Tensors that were made in inference mode cannot take part in a gradient, but their copies can.
    trial = _Trial(fused, {degrees: tensor.clone() for degrees, tensor in coefficients.items()}, device)
    expected = trial.plain(training)
    try:
        with torch.no_grad():
            actual = trial.fused(training=False)
        if training:
            actual, expected = actual + trial.fused(training=True), expected[:2] + expected
        actual = [result.cpu() for result in actual]  # a GPU reports its errors late
    except Exception as failure:  # Triton compiles on the first call, and has errors of many kinds
        raise KernelsUnavailable(f"They failed: {_both_ends(failure)}. Set `kernels: torch`.") from failure
    for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        error = (ours - theirs.cpu()).abs().max().item() / max(theirs.abs().max().item(), 1e-20)
        if not error <= _TOLERANCES[fused.dtype]:
            what = ("energies", "forces")[place % 2] if place < 4 else "gradients"
            raise KernelsUnavailable(
                f"Their {what} differ from plain torch's by {error:.1e}. Set `kernels: torch`, or on a CPU set CC to "
                "another C compiler."
            )


class _Trial:
    """With an atom's own image, a repeated pair, a pair beyond the cutoff and a lone atom."""

    def __init__(
        self, kernels: GeneratedKernels, coefficients: Mapping[Degrees, Tensor], device: torch.device | str
    ) -> None:
        self._kernels, self._coefficients, layout = kernels, coefficients, kernels.layout
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int, scale: float = 1.0) -> Tensor:
            values = scale * torch.randn(shape, generator=generator, dtype=kernels.dtype, device="cpu")
            return values.to(device).requires_grad_()

        pairs = torch.tensor([[0, 0, 2, 1, 0, 3, 2], [1, 2, 1, 1, 1, 0, 4]], device=device)
        lengths = torch.tensor([[0.31], [0.52], [0.77], [0.99], [0.43], [0.6], [1.2]], device=device)
        vectors = torch.nn.functional.normalize(random(7, 3).detach()) * lengths
        self._neighbours = Neighbours(vectors, pairs, torch.tensor([1, 0, 1, 1, 0], device=device))
        read = sum(layer.read_width for layer in layout.layers)
        self._embedded, self._readout = random(5, layout.layers[0].source_widths[0]), random(read)
        self._seeds = [random(5, read), random(7, 3)]
        # Small weights keep a deep network from growing, which would make it as sensitive to rounding as to faults.
        rows = layout.knots + 4 if layout.knots else 14
        live = (torch.arange(rows, device=device) < (layout.knots or rows))[:, None]
        self._tables = [
            (random(rows, n.radial_width, scale=0.3) * live).detach().requires_grad_() for n in layout.layers
        ]
        self._weights = [
            {
                name: random(*shape, scale=0.5 / shape[1] ** 0.5 if len(shape) == 3 else _SPREADS.get(name, 1.0))
                for name, shape in layer.weight_shapes(species=2, atoms=5, pairs=7).items()
            }
            for layer in layout.layers
        ]

    def plain(self, training: bool) -> list[Tensor]:
        layout, vectors = self._kernels.layout, self._neighbours.vectors.clone().requires_grad_()
        neighbours, lengths, weights = self._neighbours._replace(vectors=vectors), vectors.norm(dim=1), []
        for own, table in zip(self._weights, self._tables, strict=True):
            density = {"density": reference.read_by_pair(own["density"], lengths)} if "density" in own else {}
            weights.append(own | density | {"table": reference.read_table(layout, table, lengths)})
        scalars = reference.propagate(layout, self._coefficients, self._embedded, neighbours, weights)
        (gradients,) = torch.autograd.grad((scalars @ self._readout).sum(), vectors, create_graph=training)
        return self._results([scalars, gradients], training)

    def fused(self, training: bool) -> list[Tensor]:
        weights = [own | {"table": table} for own, table in zip(self._weights, self._tables, strict=True)]
        inputs = self._embedded, self._neighbours, weights, self._readout
        return self._results(list(passes.propagate(self._kernels, *inputs)), training)

    def _results(self, outputs: list[Tensor], training: bool) -> list[Tensor]:
        if not training:
            return outputs
        leaves = [self._embedded, self._readout, *self._tables, *(w for own in self._weights for w in own.values())]
        seeds = [seed.detach() for seed in self._seeds]
        gradients = list(torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True))
        if knots := self._kernels.layout.knots:  # the last rows are fixed at zero
            gradients[2 : 2 + len(self._tables)] = [table[:knots] for table in gradients[2 : 2 + len(self._tables)]]
        return outputs + gradients
