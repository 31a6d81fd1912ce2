"""A split structure of which one corner is in the repulsive core: squeezed_md.py OUTPUT MODEL MODEL."""

import json
import sys
from pathlib import Path

from ase.build import bulk

import hvdtrain


def structure():
    atoms = bulk("Cu", a=3.7, cubic=True).repeat((6, 2, 2))
    atoms.positions[-1] += 0.6 * (atoms.positions[-2] - atoms.positions[-1])
    return atoms


def main(output, models):
    atoms, committee = structure(), hvdtrain.Calculator(models, "cpu", distributed=True)
    rank = committee.ranks.rank
    for _ in range(2):
        committee.calculate(atoms)
    results = committee.results["forces_std"].tolist()
    (output / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
