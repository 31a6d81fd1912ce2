"""A split structure of which one corner is in the repulsive core: squeezed_md.py OUTPUT MODEL MODEL."""

import json
import sys
from pathlib import Path

import numpy as np
from ase.build import bulk

import hvdtrain
from hvdtrain.deploy.lammps.calculator import DomainCalculator


def structure():
    atoms = bulk("Cu", a=3.7, cubic=True).repeat((6, 2, 2))
    atoms.positions[-1] += 0.6 * (atoms.positions[-2] - atoms.positions[-1])
    atoms.set_tags(np.arange(1, len(atoms) + 1))
    return atoms


def main(output, models):
    atoms, committee = structure(), hvdtrain.Calculator(models, "cpu", distributed=True)
    domain = DomainCalculator(models[0], device="cpu")
    rank = committee.ranks.rank
    for _ in range(2):
        committee.calculate(atoms)
        domain.calculate(atoms[48 * rank : 48 * (rank + 1)])  # only the second rank has the close pair
    results = [committee.results["forces_std"].tolist(), domain.results["energy"], domain.results["stress"].tolist()]
    (output / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
