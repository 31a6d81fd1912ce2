"""The ASE calculator on the device against plain torch on the CPU, at single points and along a short MD."""

import time

import numpy as np
import torch
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

import hvdtrain
from gpu_check.check import Check
from gpu_check.comparison import TOLERANCES, compare_calculators, difference
from gpu_check.samples import probes, small_frames
from gpu_check.training import configure

_STEPS, _STEPS_COMPARED = 100, 20  # trajectories part with time, whatever computes them
_KELVIN = 600


def run(check: Check) -> None:
    model = hvdtrain.train(configure("run", small_frames(), check.device, "fused", epochs=3)).model
    reference = hvdtrain.Calculator(model, device="cpu", kernels="torch")
    allocated = torch.cuda.memory_stats().get("allocation.all.allocated", 0) if check.on_gpu else 0
    calculator = hvdtrain.Calculator(model, device=check.device, kernels="fused")
    check.note(f"A float32 model runs with the fused kernels on {check.device}, and with plain torch on the CPU.")
    compare_calculators(check, calculator, reference, probes(), TOLERANCES["float32"])
    if check.on_gpu:
        check.expect("the calculator uses the GPU", torch.cuda.memory_stats()["allocation.all.allocated"] > allocated)

    start = max(small_frames(), key=len).copy()
    spread = np.sqrt(start.get_masses() * units.kB * _KELVIN)[:, None]
    start.set_momenta(spread * np.random.default_rng(0).normal(size=(len(start), 3)))
    started = time.perf_counter()
    moves, potential, kinetic = _dynamics(start, calculator, _STEPS)
    milliseconds = 1000 * (time.perf_counter() - started) / _STEPS
    found = difference(moves[_STEPS_COMPARED], _dynamics(start, reference, _STEPS_COMPARED)[0][-1])
    check.at_most(
        f"relative difference in the displacements after {_STEPS_COMPARED} MD steps", found, TOLERANCES["float32"]
    )
    # Forces that are not the energy's gradient change the total about as much as its two terms.
    drift = np.ptp(potential + kinetic) / np.ptp(potential)
    check.at_most(f"range of the total energy over that of the potential energy, in {_STEPS} steps", drift, 1e-2)
    check.note(f"CUDA graphs served {calculator._replays.count} of the force calls.")
    if check.on_gpu:
        check.expect("the force call replays as a CUDA graph", calculator._replays.count > 0)
    check.note(f"An MD step of {len(start)} atoms took {milliseconds:.1f} ms.")


def _dynamics(start: Atoms, calculator: hvdtrain.Calculator, steps: int) -> list[np.ndarray]:
    """The displacements, potential energies and kinetic energies, from the start on."""
    atoms = start.copy()
    atoms.calc = calculator
    states = [
        (atoms.positions - start.positions, atoms.get_potential_energy(), atoms.get_kinetic_energy())
        for _ in VelocityVerlet(atoms, timestep=2 * units.fs).irun(steps)
    ]
    return [np.array(series) for series in zip(*states, strict=True)]
