"""The fused kernels against plain torch on the same device, with the default model."""

import numpy as np
import torch

import hvdtrain
from gpu_check.check import Check
from gpu_check.comparison import TOLERANCES, compare_calculators, difference
from gpu_check.samples import probes, small_frames
from gpu_check.training import configure, metrics, train


def run(check: Check, dtype: str) -> None:
    tolerance = TOLERANCES[dtype]
    check.note(f"The fused kernels are compared with plain torch, both on {check.device} and in {dtype}.")
    (gradient, losses), (plain_gradient, plain_losses) = (
        _two_steps(check.device, kernels, dtype) for kernels in ("fused", "torch")
    )
    check.at_most("relative difference in a training step's gradient", difference(gradient, plain_gradient), tolerance)
    check.at_most("relative difference in the loss before and after it", difference(losses, plain_losses), tolerance)
    fused, plain = (
        hvdtrain.Calculator("torch/model.safetensors", device=check.device, kernels=kernels)
        for kernels in ("fused", "torch")
    )
    compare_calculators(check, fused, plain, probes(), tolerance)


def _two_steps(device: str, kernels: str, dtype: str) -> tuple[np.ndarray, list[float]]:
    """The first gradient, and both losses. Adam and clipping would hide a wrong factor from the weights."""
    config = configure(kernels, small_frames()[:10], device, kernels, dtype, batch_size=10, epochs=2, clip_norm=None)
    gradients: list[torch.Tensor] = []
    train(config, lambda parameters: gradients.append(torch.cat([p.grad.flatten() for p in parameters])))
    return gradients[0].cpu().numpy(), metrics(config, "loss")
