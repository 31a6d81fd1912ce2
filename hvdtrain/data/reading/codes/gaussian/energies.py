"""Which of the energies in a Gaussian log is the one whose gradient is printed."""

import re
from dataclasses import dataclass

from ase.units import Hartree

from hvdtrain.data.reading.text.lines import last_number, numbers
from hvdtrain.runtime.errors import FrameError

# A method prints the energies of those that it builds on before its own, so the last of these lines counts.
MARKS = (
    r"(?P<scf>SCF Done:|Energy= *-?\d|Recovered energy=)"
    r"|(?P<correlated>E2 ?=.*MP2|E2\(.*E\(|E\(2\)=.*E\(MP2\)|E3 ?=|E4\(\w+\) ?=.*MP4|DEMP5 ?=|(CCSD|QCISD)\(T\)="
    r"|Wavefunction amplitudes converged\. E)"
    r"|(?P<iterated>DE\((Corr|CORR|CI)\)=.*E\((CORR|CI)\)=)"
    r"|(?P<combined>ONIOM: extrapolated energy|Counterpoise:? corrected energy)"
    r"|(?P<excited>Total Energy, E\()"
)
_CORRELATED = re.compile(r"\b(r|u|ro)?(mp[2-5]|ccs?d|qcisd|cis?d)")
_EXCITED = re.compile(r"\b(r|u)?(td|tda|cis|eom|eomccsd|eom-ccsd)\b")
_UNKNOWN = re.compile(r"\b(r|u|ro)?(casscf|cas|mcscf|gvb|sac-?ci|bd|cis\(d\))(?!\w)")
_BY_DIFFERENCES = re.compile(r"(ccsd|qcisd)[(=-]t|mp4(?![(=]?s?dq)|mp5|enonly|\bro(mp[2-4]|ccsd)")


@dataclass
class Energies:
    """The energies of one geometry, in eV, and the name of the method that gave them."""

    ground: float | None = None
    excited: float | None = None
    method: str = ""
    is_correlated: bool = False

    def note(self, mark: str, line: str) -> None:
        """Note the energy in a line that has one of MARKS."""
        if mark == "scf":
            self.ground = numbers(line.partition("=")[2], 1)[0] * Hartree
            self.method = re.sub(r"\((RO|R|U)", "(", line.partition("=")[0].strip())
            self.is_correlated = False
        elif mark == "excited":
            self.excited = last_number(line) * Hartree
        elif mark == "iterated":
            self.ground = numbers(line.split("=")[2], 1)[0] * Hartree
            self.is_correlated = True
        else:
            self.ground = last_number(line) * Hartree
            self.method += " " + line.partition("=")[0].strip()
            self.is_correlated = True

    def is_final(self, route: str) -> bool:
        """Return whether the method that the route asks for has given its energy."""
        return self.ground is not None and (self.is_correlated or not _CORRELATED.search(route))

    def label(self, route: str, has_forces: bool) -> float | None:
        """Return the energy that belongs to the forces, or refuse a job in which it is not known."""
        if match := _UNKNOWN.search(route):
            raise _refusal(f"the energies of {match[0].upper()} jobs are not read")
        if has_forces and _BY_DIFFERENCES.search(route):
            raise _refusal("its forces come from finite differences, so its last energy is that of displaced atoms")
        if has_forces and self.excited is not None:
            return self.excited
        if not self.is_final(route) or (has_forces and _EXCITED.search(route)):
            raise _refusal("the energy of the method in its route is not where Gaussian usually prints it")
        return self.ground


def _refusal(cause: str) -> FrameError:
    return FrameError(f"{cause}. Take energy and forces from the formatted checkpoint, and write them as extended XYZ.")
