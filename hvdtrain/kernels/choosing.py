"""The choice between the fused kernels and plain torch, and its description for the log."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from hvdtrain.kernels.c.kernels import CKernels
from hvdtrain.kernels.errors import KernelsUnavailable
from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.kernels.irreps import Degrees
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.startup_check import TOLERANCES, check_against_reference
from hvdtrain.kernels.triton.kernels import TritonKernels
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)

Mode = Literal["auto", "fused", "torch"]

_BECAUSE = ", because: "  # only one rank logs, so the reason for a fallback travels in its description


def select_kernels(
    mode: Mode, layout: Layout, coefficients: Mapping[Degrees, Tensor], like: Tensor, training: bool = True
) -> tuple[FusedKernels | None, str]:
    """Return checked kernels for the dtype and device of `like`, or None for plain torch, and a description."""
    if mode == "torch":
        return None, "plain torch"
    try:
        kernels = _checked_kernels(layout, coefficients, like, training)
    except KernelsUnavailable as reason:
        if mode == "fused":
            raise InputError(f"`kernels: fused` is set, but the fused kernels are unavailable. {reason}") from None
        log.warning("Using plain torch, which is slower, as the fused kernels are unavailable. %s", reason)
        return None, f"plain torch{_BECAUSE}{reason}"
    return kernels, kernels.description


def _checked_kernels(
    layout: Layout, coefficients: Mapping[Degrees, Tensor], like: Tensor, training: bool
) -> FusedKernels:
    if like.device.type not in ("cpu", "cuda") or like.dtype not in TOLERANCES:
        raise KernelsUnavailable(
            f"They run in float32 or float64 on a CPU or a CUDA GPU, and the model is {like.dtype} on "
            f"{like.device}. Set `kernels: torch` for this model."
        )
    kernels: FusedKernels
    if like.is_cpu:
        kernels = CKernels(layout, coefficients, like.dtype)
    else:
        kernels = TritonKernels(layout, coefficients, like.dtype)
        log.info("Checking the Triton kernels. For a new model shape, compiling them can take a few minutes.")
    with torch.autocast(like.device.type, enabled=False):
        check_against_reference(kernels, coefficients, like.device, training)
    return kernels


def summarise_ranks(descriptions: Sequence[str]) -> str:
    """Return the kernels of all ranks in a few words, and warn of each fallback that rank 0 has not explained."""
    summaries = []
    for description in dict.fromkeys(descriptions):
        summary, _, reason = description.partition(_BECAUSE)
        if summary not in summaries:
            summaries.append(summary)
        if reason and description != descriptions[0]:
            ranks = ", ".join(str(rank) for rank, other in enumerate(descriptions) if other == description)
            log.warning("On rank %s, the fused kernels are unavailable and plain torch is used. %s", ranks, reason)
    return " and ".join(summaries)
