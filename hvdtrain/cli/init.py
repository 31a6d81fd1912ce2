"""Write an example config and a small synthetic data set."""

import argparse
import shlex
from importlib import resources
from pathlib import Path

from hvdtrain.runtime.errors import InputError

_FRAME_COUNTS = {"train.xyz": 200, "test.xyz": 40}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="created if need be")


def run(arguments: argparse.Namespace) -> int:
    import ase.io

    from hvdtrain.data.example import copper_gold_frames

    folder: Path = arguments.folder
    existing_files = [folder / name for name in ("config.yaml", *_FRAME_COUNTS) if (folder / name).exists()]
    if existing_files:
        raise InputError(f"{existing_files[0]} exists and would be overwritten. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for seed, (name, count) in enumerate(_FRAME_COUNTS.items()):
            with (folder / name).open("w") as file:
                ase.io.write(file, copper_gold_frames(count, seed), "extxyz", parallel=False)
        (folder / "config.yaml").write_bytes(resources.files(__package__).joinpath("example.yaml").read_bytes())
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another folder.") from None
    print(f"Wrote config.yaml and synthetic Cu-Au frames, labelled with ASE's EMT, to {folder}. To train:")
    print(f"  cd {shlex.quote(str(folder))}\n  horovodrun -np 2 hvdtrain config.yaml   # or: hvdtrain config.yaml")
    return 0
