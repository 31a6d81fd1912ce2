"""New structures around the user's, by rattling them and by MD, with a model's predictions as their labels."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import ase.io
import numpy as np
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md import Langevin

from hvdtrain.data.reading.electronic_state import Stated
from hvdtrain.data.reading.keys import PREDICTION_MARK
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.deploy.calculator import Calculator
from hvdtrain.deploy.probes import femtoseconds_for, large_enough_for_md, thermal_momenta
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.progress import Progress
from hvdtrain.runtime.ranks import Ranks

_FRAMES_PER_RUN = 20
_STEPS_PER_FRAME = 20
_FRICTION = 0.01 / units.fs
_COLDEST = 0.3  # of the highest temperature
_RATTLE = 0.04  # of the shortest distance, at 1000 K; about the thermal displacement of a stiff crystal
_STRAIN = 0.02  # of each component


class Labeller(Calculator):
    """A calculator that refuses a structure inside the repulsive core, where its results are no labels."""

    def _core_acts(self) -> None:
        raise InputError("The repulsive core has acted.")

    def afresh(self) -> "Labeller":
        """Forget the neighbour list, on whose history the order of the sums, and so their rounding, depends."""
        self.reset()
        self._start()
        return self


@dataclass(frozen=True)
class Widening:
    """Makes frames from `starts`, and has the teacher label them. The result is the same on any number of ranks."""

    starts: FrameSet
    teacher: Labeller
    temperature: float  # the highest, in K
    seed: int
    ranks: Ranks

    def rattles(self, count: int) -> list[str]:
        """Return about so many strained and rattled frames, in extended XYZ."""
        return self._in_runs("rattled", count, 1, self._rattled)

    def dynamics(self, count: int, driver: Labeller, name: str) -> list[str]:
        """Return about so many frames of MD with the forces of `driver`. A run ends where a model gives up."""
        return self._in_runs(name, count, _FRAMES_PER_RUN, lambda atoms, random: self._md(atoms, random, driver))

    def _in_runs(
        self, name: str, count: int, run_length: int, make: Callable[[Atoms, np.random.RandomState], Iterator[Atoms]]
    ) -> list[str]:
        """Share out runs, each of which has its own random numbers and starts from one of the user's frames."""
        firsts = range(0, count, run_length)
        texts = []
        with Progress(f"Making frames ({name})", count, self.ranks.size) as progress:
            for round_start in range(0, len(firsts), self.ranks.size):  # so that no rank waits long for the others
                own_texts = []
                for first in firsts[round_start + self.ranks.rank :][:1]:
                    random = np.random.RandomState([self.seed % 2**32, first, *name.encode()])
                    frames = make(self._start(random, name), random)
                    with suppress(InputError):
                        for _, atoms in zip(range(count - first), frames, strict=False):
                            own_texts.append(self._labelled(atoms))
                for its_texts in self.ranks.gather(own_texts):
                    texts += its_texts
                progress.advance(run_length * self.ranks.size)
        return texts

    def _start(self, random: np.random.RandomState, name: str) -> Atoms:
        """Return one of the user's frames, with enough atoms for disorder and with a slightly strained cell."""
        frame = self.starts[[random.randint(len(self.starts))]]
        (entry,), numbers, rows = frame.store.read(frame.rows)
        info = Stated(*frame.stated()[0].tolist()).as_info()
        atoms = Atoms(numbers, rows["position"], cell=entry["cell"], pbc=entry["pbc"])
        if not info:  # a total charge or spin belongs to the cell as it is
            atoms = large_enough_for_md(atoms)
        atoms.info = info | {"config_type": name, PREDICTION_MARK: frame.store.locate(frame.rows[0])}
        if atoms.pbc.all():
            strain = random.uniform(-_STRAIN, _STRAIN, (3, 3))
            atoms.set_cell(atoms.cell @ (np.eye(3) + strain), scale_atoms=True)
        return atoms

    def _rattled(self, atoms: Atoms, random: np.random.RandomState) -> Iterator[Atoms]:
        pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 4.0)
        shortest = np.linalg.norm(pairs.vectors, axis=1).min(initial=4.0)
        temperature = random.uniform(0, self.temperature)
        atoms.positions += random.normal(0, _RATTLE * shortest * (temperature / 1000) ** 0.5, atoms.positions.shape)
        yield atoms

    def _md(self, atoms: Atoms, random: np.random.RandomState, driver: Labeller) -> Iterator[Atoms]:
        temperature = random.uniform(_COLDEST, 1) * self.temperature
        atoms.calc = driver.afresh()
        atoms.set_momenta(thermal_momenta(atoms, temperature, random))
        step = femtoseconds_for(atoms) * units.fs
        md = Langevin(atoms, step, temperature_K=temperature, friction=_FRICTION, fixcm=False, rng=random)
        for _ in range(_FRAMES_PER_RUN):
            md.run(_STEPS_PER_FRAME)
            yield atoms

    def _labelled(self, atoms: Atoms) -> str:
        frame = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, info=atoms.info)
        self.teacher.afresh().calculate(frame)
        labels = {name: self.teacher.results.get(name) for name in ("energy", "forces", "stress")}
        frame.calc = SinglePointCalculator(frame, **labels)
        text = io.StringIO()
        ase.io.write(text, frame, format="extxyz")
        return text.getvalue()
