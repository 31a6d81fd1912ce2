"""The refusals of formats whose labels hvdtrain cannot check."""

import re

from hvdtrain.runtime.errors import FrameError

_AS_EXTXYZ = "Write its converged frames as extended XYZ, in eV and Å."
_WITH_ASE = (
    "Convert it to extended XYZ, for example with `ase convert FILE frames.xyz`. Then compare the energy and forces "
    "of one frame with the output, and remove any step that did not converge."
)
_WITH_CASTEP_FILE = (
    "it is a trajectory of CASTEP, which does not say whether each step converged. Name the run's .castep file "
    "instead. If every step converged, `ase convert FILE frames.xyz` also gives a file that is read."
)
_BINARY = {
    rb"(?s).{8}DUMP(ATOM|CUSTOM)": (
        "it is a binary LAMMPS dump. Convert it to text with LAMMPS's tool binary2txt, and set data.type_map."
    ),
    rb"(- of Ulm|AFFormat)GPAW": f"it is a restart file of GPAW, a format that is not read. {_WITH_ASE}",
    rb"CDF[\x01\x02\x05]": f"it is a NetCDF file, a format that is not read. {_WITH_ASE}",
    rb"(?s).{4}CORD": f"it is a DCD trajectory, which names no elements. {_AS_EXTXYZ}",
}
# Patterns for the start of a file, and the whole message. ASE's conversion of most of these would be wrong.
_WITH_REASON = {
    r"<-- E\s*$": _WITH_CASTEP_FILE,
    r"^\.Version \S+ of ABINIT": "it is ABINIT's log. Name the run's main output, its .abo or .out file, instead.",
    r":simulation xmlns:": f"it is not read, and ASE takes Qbox's Hartree and Bohr for eV and Å. {_AS_EXTXYZ}",
    r"&{44}$": f"it is not read, and ASE takes Dacapo's cell for not periodic. {_AS_EXTXYZ}",
    r"(?i:\A#[ \t]*total energy)": (
        f"it is ænet's XSF, which is not read. ASE drops its energy and takes its eV/Å for Hartree/Å. {_AS_EXTXYZ}"
    ),
    r"GAMESS VERSION|^ \$DATA": (
        f"it is output of GAMESS, which is not read. ASE pairs a search's first geometry with its last energy. "
        f"{_AS_EXTXYZ}"
    ),
    r"^TITL[ \t]+\S+[ \t]+-?0*\.?0*[1-9]": (
        f"it is a SHELX file under pressure, which gives an enthalpy and no energy. {_AS_EXTXYZ}"
    ),
}
_READ_BY_ASE = {
    "GPAW": r"^  ___ ___ ___ _ _ _",
    "NWChem": r"Northwest Computational Chemistry Package",
    "ONETEP": r"Linear-Scaling Ab Initio Total Energy Program",
    "Turbomole": r"^\$grad",
}
_NOT_READ_BY_ASE = {
    "DFTB+": r"^\|[ \t]+DFTB\+|^Total energy:[ \t]+\S+ H\b",
    "xtb": r"\|[ \t]+x T B[ \t]+\||\* xtb version",
    "SIESTA": r"WELCOME TO SIESTA",
    "Q-Chem": r"Welcome to Q-Chem",
    "Psi4": r"Psi4: An Open-Source",
}


def refuse_by_content(content: bytes, text: str) -> None:
    """Raise FrameError if the start of a file shows it to be the output of a program that has no reader."""
    for magic, message in _BINARY.items():
        if re.match(magic, content):
            raise FrameError(message)
    for pattern, message in _WITH_REASON.items():
        if re.search(pattern, text, re.MULTILINE):
            raise FrameError(message)
    for patterns, cure in ((_READ_BY_ASE, _WITH_ASE), (_NOT_READ_BY_ASE, _AS_EXTXYZ)):
        for program, signature in patterns.items():
            if re.search(signature, text, re.MULTILINE):
                raise FrameError(
                    f"it is output of {program}, a format that is not read, since hvdtrain cannot check its "
                    f"convergence and labels. {cure}"
                )


def unchecked_labels(format_name: str) -> FrameError:
    """Return the refusal of a structure file that also holds labels."""
    if format_name.startswith("dlp"):
        return FrameError(f"DL_POLY's forces are not read, and ASE does not turn them into eV/Å. {_AS_EXTXYZ}")
    return FrameError(
        f"it holds energies or forces, and the format {format_name} is read only for structures, since programs "
        f"write its labels in different units. {_AS_EXTXYZ}"
    )


def unknown() -> FrameError:
    """Return the refusal of a file whose format is not recognised."""
    return FrameError(
        "its format is not recognised, so it is not read. Convert it to extended XYZ in eV and Å, for example with "
        "`ase convert FILE frames.xyz`."
    )
