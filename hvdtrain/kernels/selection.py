"""Chooses between the fused and the reference kernels, and trusts the fused ones only after comparing the two."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hvdtrain.distributed.precision import full_float32
from hvdtrain.kernels.build import KernelsUnavailable
from hvdtrain.kernels.c_kernels import CKernels
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.layout import Degrees, LayerLayout, Layout
from hvdtrain.kernels.reference import ReferenceKernels
from hvdtrain.kernels.triton_kernels import TritonKernels
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

Mode = Literal["auto", "fused", "torch"]

_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-10}  # of the largest value in a result
_BECAUSE = ", because: "


class Fallback(ReferenceKernels):
    """Plain torch in the fused kernels' place. Only one rank logs, so the reason travels in the description."""

    def __init__(self, layout: Layout, reason: str) -> None:
        super().__init__(layout)
        self._reason = reason

    @property
    def description(self) -> str:
        return f"{super().description}{_BECAUSE}{self._reason}"


def summarise_ranks(descriptions: Sequence[str]) -> str:
    """The kernels of all ranks in a few words. Warns of each fallback whose reason rank 0 has not given itself."""
    for description in dict.fromkeys(descriptions):
        if description != descriptions[0] and (reason := description.partition(_BECAUSE)[2]):
            ranks = ", ".join(str(rank) for rank, other in enumerate(descriptions) if other == description)
            log.warning("On rank %s, the fused kernels are unavailable and plain torch is used. %s", ranks, reason)
    return " and ".join(dict.fromkeys(description.partition(_BECAUSE)[0] for description in descriptions))


def select_kernels(
    mode: Mode, layout: Layout, coefficients: Mapping[Degrees, Tensor], like: Tensor
) -> ReferenceKernels:
    """Kernels for the dtype and device of `like`."""
    if mode == "torch":
        return ReferenceKernels(layout)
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
            check_against_reference(fused, coefficients, like.device)
    except KernelsUnavailable as reason:
        if mode == "fused":
            raise InputError(f"`kernels: fused` is set, but the fused kernels are unavailable. {reason}") from None
        log.warning("Using plain torch, which is slower, as the fused kernels are unavailable. %s", reason)
        return Fallback(layout, str(reason))
    return fused


class Example(NamedTuple):
    name: str
    run: Callable[[ReferenceKernels, Sequence[Tensor]], Sequence[Tensor]]
    inputs: list[Tensor]
    moving: int = 1  # how many of the first inputs always depend on the positions


def examples(
    layout: Layout, coefficients: Mapping[Degrees, Tensor], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Iterator[Example]:
    """A small random case for every operation of a network."""
    generator = torch.Generator().manual_seed(0)
    channels = layout.channels
    species = torch.tensor([1, 0, 1, 1], device=device)
    # With an atom's own image, a repeated pair and a lone atom.
    pairs = torch.tensor([[0, 0, 2, 1, 0], [1, 2, 1, 1, 1]], device=device)
    atoms, count = len(species), pairs.shape[1]

    def random(*shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, dtype=dtype)).to(device).requires_grad_()

    def of_layer(layer: LayerLayout) -> Iterator[Example]:
        widths = {target: layer.blocks_before_gate(target) * channels for target in layer.targets}
        connected = len(layer.connected)
        yield Example(
            "convolution",
            lambda kernels, x: kernels.convolve(layer, coefficients, pairs, x[0], x[1], x[2:]),
            [random(count, (layout.l_max + 1) ** 2), random(count, len(layer.paths) * channels)]
            + [random(atoms * source.components, channels) for source in layer.sources],
            moving=2,
        )
        yield Example(
            "self-connection",
            lambda kernels, x: kernels.mix_by_species(layer, species, x[:connected], x[connected:]),
            [random(atoms * irrep.components, channels) for irrep in layer.connected]
            + [random(2, channels, widths[irrep]) for irrep in layer.connected],
        )
        yield Example(
            "gate",
            lambda kernels, x: kernels.gate(layer, x),
            [random(atoms * target.components, width) for target, width in widths.items()],
        )

    yield Example("expansion", lambda kernels, x: kernels.expand(x[0]), [random(19, 3, scale=0.4)])
    yield Example("SiLU", lambda kernels, x: [kernels.silu(x[0])], [random(5, 7, scale=4)])
    factors = [random(13, channels), random(channels, 7 * channels)]
    yield Example("product", lambda kernels, x: [kernels.product(x[0], x[1], even_if_slower=True)], factors)
    for layer in dict.fromkeys(layout.layers):
        yield from of_layer(layer)


def three_phases(kernels: ReferenceKernels, example: Example) -> list[Tensor]:
    """The outputs, their gradients and the gradients of those, each time for a fixed random weighting."""
    generator = torch.Generator().manual_seed(1)
    leaves, results = list(example.inputs), list(example.run(kernels, example.inputs))
    collected = list(results)
    for last in (False, True):
        total, weights = _weighted_sum(results, generator)
        results = list(torch.autograd.grad(total, leaves, create_graph=not last, materialize_grads=True))
        collected += results
        leaves += weights
    return collected


def forces_only(kernels: ReferenceKernels, example: Example) -> list[Tensor]:
    """As in MD: the weights are constants, and the gradient is not differentiated again."""
    moving, fixed = example.inputs[: example.moving], example.inputs[example.moving :]
    outputs = example.run(kernels, [*map(Tensor.clone, moving), *map(Tensor.detach, fixed)])
    total, _ = _weighted_sum(outputs, torch.Generator().manual_seed(1))
    return list(torch.autograd.grad(total, moving, materialize_grads=True))


def weights_only(kernels: ReferenceKernels, example: Example) -> list[Tensor]:
    """As in training: a loss of outputs and forces, whose gradient is not wanted for the first input, the geometry."""
    generator = torch.Generator().manual_seed(1)
    inputs = [tensor.clone() for tensor in example.inputs]  # a kernel leaves out no gradient of a leaf
    outputs = example.run(kernels, inputs)
    total, weights = _weighted_sum(outputs, generator)
    gradients = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
    loss, _ = _weighted_sum([*outputs, *gradients], generator)
    return list(torch.autograd.grad(loss, [*example.inputs[1:], *weights], materialize_grads=True))


def _weighted_sum(results: Sequence[Tensor], generator: torch.Generator) -> tuple[Tensor, list[Tensor]]:
    weights = [torch.randn(r.shape, generator=generator, dtype=r.dtype).to(r.device).requires_grad_() for r in results]
    return torch.stack([(r * weight).sum() for r, weight in zip(results, weights, strict=True)]).sum(), weights


def _every_use(kernels: ReferenceKernels, example: Example) -> list[Tensor]:
    """Kernels leave out the gradients that nobody wants, so each use can run other code."""
    uses = (three_phases, forces_only, weights_only) if len(example.inputs) > 1 else (three_phases,)
    return [result for use in uses for result in use(kernels, example)]


def _both_ends(failure: Exception) -> str:
    """CUDA names the cause first, and Triton's compiler last."""
    text = " ".join(str(failure).split()).rstrip(".")
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


@full_float32()
@torch.inference_mode(False)
@torch.enable_grad()
def check_against_reference(
    fused: GeneratedKernels, coefficients: Mapping[Degrees, Tensor], device: torch.device | str = "cpu"
) -> None:
    reference = ReferenceKernels(fused.layout)
    # Tensors that were made in inference mode cannot take part in a gradient, but their copies can.
    coefficients = {degrees: tensor.clone() for degrees, tensor in coefficients.items()}
    for example in examples(fused.layout, coefficients, fused.dtype, device):
        try:
            results = [result.cpu() for result in _every_use(fused, example)]  # a GPU reports its errors late
        except Exception as failure:  # Triton compiles on the first call, and has errors of many kinds
            raise KernelsUnavailable(
                f"Their {example.name} failed: {_both_ends(failure)}. Set `kernels: torch`."
            ) from failure
        for actual, expected in zip(results, _every_use(reference, example), strict=True):
            error = (actual - expected.cpu()).abs().max().item()
            if not error <= _TOLERANCES[fused.dtype] * (1 + expected.abs().max().item()):
                raise KernelsUnavailable(
                    f"Their {example.name} differs from plain torch by {error:.1e}. Set `kernels: torch`, or on a CPU "
                    "set CC to another C compiler."
                )
