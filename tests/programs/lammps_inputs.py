"""Runs `hvdtrain lammps` on in.lmp in each of several folders, and leaves `status` and `output` there.

LAMMPS may end its process, so each input gets a fork. They share one import of torch.
"""

import multiprocessing
import os
import sys
from pathlib import Path

from hvdtrain.cli import main
from hvdtrain.deploy.lammps.loading import restart_with_runtimes_of


def run(folder, model, library):
    os.chdir(folder)
    with Path("output").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.exit(main(["lammps", model, "in.lmp", "--library", library, "--device", "cpu"]))


if __name__ == "__main__":
    model, library, *folders = sys.argv[1:]
    restart_with_runtimes_of(library)
    from hvdtrain import Calculator

    Calculator(model, "cpu")  # fills the caches that the forks inherit
    for folder in folders:
        process = multiprocessing.get_context("fork").Process(target=run, args=(folder, model, library))
        process.start()
        process.join(60)
        process.kill()
        Path(folder, "status").write_text(str(process.exitcode))
