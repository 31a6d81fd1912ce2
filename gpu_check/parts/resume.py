"""A run that is stopped in the middle of an epoch and resumed, against the unbroken run."""

import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from gpu_check.check import Check
from gpu_check.comparison import difference
from gpu_check.samples import small_frames
from gpu_check.training import Config, configure, metrics, train

_EPOCHS, _SIGNAL_AFTER = 4, 7
_TOLERANCE = 1e-8  # not zero, because a GPU's atomic additions come in any order


def run(check: Check) -> None:
    frames = small_frames()[:50]
    unbroken, broken = (
        configure(name, frames, check.device, "fused", "float64", batch_size=10, epochs=_EPOCHS)
        for name in ("unbroken", "broken")
    )
    for config in (unbroken, broken):
        config["data"]["validation"] = 0.1
    # Each leg has a new process, so that only the checkpoint can carry anything over.
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        (state, steps), (stop_state, before), (end_state, after) = pool.map(
            _leg, [unbroken, broken, broken], [None, _SIGNAL_AFTER, None]
        )
    check.note(f"The default model is trained in float64 with the fused kernels, for {_EPOCHS} epochs.")
    losses = metrics(unbroken, "loss")[::2]
    check.expect(
        f"the unbroken run finishes, and its training loss falls from {losses[0]:.3g} to {losses[-1]:.3g}",
        state == "finished" and losses[-1] < losses[0],
    )
    check.expect(
        f"SIGUSR1 stops the other in the middle of an epoch, after step {before} of {steps}",
        stop_state == "stopped" and before not in metrics(unbroken, "step"),
    )
    # A run that started anew would end with the same weights too.
    check.expect(f"it resumes and takes only the other {after}", end_state == "finished" and before + after == steps)
    for field in ("loss", "energy_rmse", "forces_rmse", "stress_rmse"):
        found = difference(metrics(broken, field), metrics(unbroken, field))
        check.at_most(f"relative difference in every epoch's `{field}`", found, _TOLERANCE)
    check.at_most("relative difference in the saved model", difference(_saved(broken), _saved(unbroken)), _TOLERANCE)


def _leg(config: Config, signal_after: int | None) -> tuple[str, int]:
    """The state in which the run ends, and the steps that this process took."""
    steps = 0

    def count(_: object) -> None:
        nonlocal steps
        steps += 1
        if steps == signal_after:
            signal.raise_signal(signal.SIGUSR1)

    return train(config, count), steps


def _saved(config: Config) -> np.ndarray:
    tensors = load_file(Path(config["output"]) / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])
