"""The settings of a VASP run under which its labels are not those of the atoms alone, in their ground state."""

import re
from collections import defaultdict

from hvdtrain.data.reading.codes import steps
from hvdtrain.data.reading.findings import Finding, Kind

TAGS = (
    "EFIELD",
    "EFIELD_PEAD",
    "EFOR",
    "ICHARG",
    "ICORELEVEL",
    "ISIF",
    "I_CONSTRAINED_M",
    "LCALCEPS",
    "LEPSILON",
    "SCALEE",
    "VCA",
)
_VALUE = re.compile(r"(?:\d+\*)?([-+]?(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?)")  # 3*0.5 is a repeated value


class Settings:
    """All the values that a file gives for each tag: those of the INCAR, and those in force."""

    def __init__(self) -> None:
        self._values: dict[str, set[float]] = defaultdict(set)

    def note(self, tag: str, text: str) -> None:
        """Note a tag's values at the start of the text, before any comment. True counts as 1."""
        if tag not in TAGS:
            return
        for word in text.lower().replace('"', " ").replace(";", " ; ").split():
            if word in ("t", ".true.", "true"):
                self._values[tag].add(1)
            elif match := _VALUE.fullmatch(word):
                self._values[tag].add(float(match[1].replace("d", "e")))
            else:
                break

    def findings(self) -> list[Finding]:
        """Return what the settings so far mean for the run's labels."""
        values = self._values
        findings: list[Finding] = []
        if any(values["EFIELD"]):
            findings.append(steps.applied("an external electric field (EFIELD)"))
        # For a dielectric response, the field only probes the ground state.
        if any(values["EFIELD_PEAD"]) and not any(values["LCALCEPS"] | values["LEPSILON"]):
            findings.append(steps.applied("an external electric field (EFIELD_PEAD)"))
        if any(values["EFOR"]):
            findings.append(steps.applied("external forces (EFOR)"))
        if any(value >= 10 for value in values["ICHARG"]):
            findings.append(_other_surface("are not self-consistent, since ICHARG kept the density fixed"))
        if 2 in values["ICORELEVEL"]:
            findings.append(_other_surface("have a core hole (ICORELEVEL = 2)"))
        if any(values["I_CONSTRAINED_M"]):
            findings.append(_other_surface("have constrained magnetic moments (I_CONSTRAINED_M)"))
        if values["SCALEE"] - {1}:
            findings.append(_other_surface("have scaled energies and forces (SCALEE)"))
        if values["VCA"] - {1}:
            findings.append(_other_surface("have virtual atoms, which are mixtures of elements (VCA)"))
        if 1 in values["ISIF"]:
            text = "have a stress of which only the trace is right (ISIF = 1), so it is left out"
            findings.append(Finding(Kind.OTHER_SURFACE, text, ("stress",)))
        return findings


def _other_surface(text: str) -> Finding:
    return Finding(Kind.OTHER_SURFACE, f"{text}, so they are left out")
