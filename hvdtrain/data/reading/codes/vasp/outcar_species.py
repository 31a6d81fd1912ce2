"""Which atom of an OUTCAR is which element, from that file alone."""

import math
from dataclasses import dataclass, field
from itertools import chain, combinations

import numpy as np

from hvdtrain.data.reading.codes.species import element_named
from hvdtrain.runtime.errors import FrameError

_PRINTED_COUNTS = 10  # VASP up to 6.3 prints no more
_MOST_CANDIDATES = 2_000_000
_ROUNDING = 1.01e-4  # eV per atom: an atom's energy is the sum of two numbers with four decimals


@dataclass
class Species:
    """What the header of an OUTCAR says about the species and their numbers of atoms."""

    potcars: list[str] = field(default_factory=list)  # all titles, and then all of them again
    titles: int = 0  # how many POTCARs it quotes
    ions: int = 0
    ions_per_type: str = ""
    valences: list[float] = field(default_factory=list)
    electrons: float | None = None
    atom_energies: list[float] = field(default_factory=list)
    atomic_energy: float | None = None  # their sum over the atoms

    def elements_and_charge(self, old_rules: bool) -> tuple[np.ndarray, float | None]:
        """Return each atom's atomic number, and the cell's charge if the header settles it."""
        counts = self._counts(old_rules)
        if sum(counts) != self.ions or not 0 < len(counts) <= len(self.potcars) or min(counts) < 0:
            raise FrameError(
                "its header does not say how many atoms each POTCAR has. Copy the file again, or use the run's "
                "vasprun.xml."
            )
        if not (self._names_all(len(counts)) or old_rules):
            raise FrameError(
                f"its header counts the atoms of {len(counts)} species, but has the POTCAR lines of fewer, so the "
                "elements are not known. Copy the file again, or use the run's vasprun.xml."
            )
        names = [_species_name(title) for title in self.potcars[: len(counts)]]
        charge = None
        if self.electrons is not None and len(self.valences) == len(counts):
            charge = round(float(np.dot(counts, self.valences)) - self.electrons, 2)
        return np.repeat([element_named(name) for name in names], counts), charge

    def _names_all(self, species: int) -> bool:
        """Return whether the first so many POTCAR lines are all of the first listing, and not of its repetition."""
        if self.titles >= species:
            return True
        names = [title.split() for title in self.potcars]
        if names[0] not in names[1:]:
            return True
        starts = [place for place in range(species, len(names)) if names[place] == names[0]]
        return any(names[start : start + species] == names[:species] for start in starts)

    def _counts(self, old_rules: bool) -> list[int]:
        """Return the number of atoms of each species, or nothing if their line cannot be read."""
        text = self.ions_per_type.rstrip()
        if not text.replace(" ", "").isdecimal():
            return []
        counts = [int(word) for word in text.split()]
        if sum(counts) > self.ions:
            counts = _touching_counts(text)
        unprinted_species = len(self.potcars) // 2 - len(counts)
        if len(counts) == _PRINTED_COUNTS and 0 < unprinted_species <= self.ions - sum(counts):
            counts += self._unprinted(counts, old_rules)
        return counts

    def _unprinted(self, printed: list[int], old_rules: bool) -> list[int]:
        """Return the one way to share the other atoms among the other species that gives the run's atomic energy."""
        species = len(self.potcars) // 2
        missing = species - len(printed)
        atoms = self.ions - sum(printed)
        ways = math.comb(atoms - 1, missing - 1)
        if ways == 1:
            return [atoms // missing] * missing
        if ways <= _MOST_CANDIDATES and self.atomic_energy is not None and len(self.atom_energies) == species:
            cuts = np.fromiter(chain.from_iterable(combinations(range(1, atoms), missing - 1)), np.int32)
            shares = np.diff(cuts.reshape(ways, -1), prepend=0, append=atoms)

            def total(per_atom: list[float]) -> np.ndarray:
                return np.dot(printed, per_atom[: len(printed)]) + shares @ per_atom[len(printed) :]

            fits = np.abs(total(self.atom_energies) + self.atomic_energy) <= _ROUNDING * self.ions
            # The number of electrons settles it only for a neutral cell, which a run need not have.
            if old_rules and fits.sum() > 1 and self.electrons is not None and len(self.valences) == species:
                fits &= np.abs(total(self.valences) - self.electrons) < 0.01
            if fits.sum() == 1:
                return shares[fits][0].tolist()
        raise FrameError(
            f"it has {species} species, but this version of VASP printed the number of atoms of only ten, and the "
            "rest of the file does not settle the others. Use the run's vasprun.xml, or add the missing numbers to "
            "the line `ions per type`."
        )


def _species_name(title: str) -> str:
    """Return the name in a POTCAR's title, which follows the functional except in a bare Coulomb potential."""
    words = title.split()
    return words[0] if "1/r" in title else words[1]


def _touching_counts(text: str) -> list[int]:
    """Return the counts in fields of four characters, which touch from 1,000 atoms on."""
    fields = [text[max(0, end - 4) : end] for end in range(len(text), 0, -4)]
    return [int(digits) for digits in reversed(fields) if digits.strip()]
