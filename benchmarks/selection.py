"""One round of active learning on acetylacetone: 50 frames at 300 K, and 50 more by `hvdtrain select` or by chance.

HVDTRAIN_DATA=FOLDER python -m benchmarks.selection OUTPUT
"""

import argparse
import logging
import sys
from pathlib import Path

import numpy as np

import hvdtrain
from benchmarks.common import errors, frame_texts
from hvdtrain import cli
from hvdtrain.models.saving import SavedModel

SEEDS, COUNT, EPOCHS, MEMBERS = (0, 1, 2), 50, 50, 3


def one_round(seed: int, folder: Path) -> dict[str, list[float]]:
    """By way of picking, the force RMSE in meV/Å on the frames kept aside at each temperature."""

    def write(name: str, texts: list[str]) -> str:
        (folder / f"{name}.xyz").write_text("".join(texts))
        return str(folder / f"{name}.xyz")

    def train(name: str, files: list[str], own_seed: int) -> str:
        config = {"output": folder / name, "seed": own_seed, "data": {"train": files, "validation": 0}}
        return str(hvdtrain.train(config | {"training": {"epochs": EPOCHS}}).model)

    random = np.random.RandomState(seed)
    start = write("start", random.choice(frame_texts("acac"), COUNT, replace=False).tolist())
    # Halves of each trajectory, so that a pick is never the neighbour in time of a frame that is kept aside.
    cool, hot = frame_texts("acac at 300 K"), frame_texts("acac at 600 K")
    pool, aside = cool[:325] + hot[:325], [write("cool", cool[325:]), write("hot", hot[325:])]
    committee = [train(f"member-{n}", [start], MEMBERS * seed + n) for n in range(MEMBERS)]
    picks = {"random": write("random", random.choice(pool, COUNT, replace=False).tolist())}
    for name, models in {"one model": committee[:1], "committee": committee}.items():
        picks[name] = str(folder / f"{name}.xyz")
        options = ["--from", write("pool", pool), "--count", str(COUNT), "--output", picks[name]]
        if cli.main(["select", *models, *options]):
            sys.exit(1)
    trained = {name: SavedModel.read(train(name, [start, file], seed)) for name, file in picks.items()}
    return {name: [1e3 * errors(model, file)["forces_rmse"] for file in aside] for name, model in trained.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    if (output := parser.parse_args().output.absolute()).exists():
        sys.exit(f"Remove {output} first.")
    output.mkdir(parents=True)
    logging.basicConfig(filename=output / "log", level=logging.INFO, format="%(message)s")
    for seed in SEEDS:
        (folder := output / str(seed)).mkdir()
        for name, (cool, hot) in one_round(seed, folder).items():
            both = np.hypot(cool, hot) / 2**0.5
            print(f"seed {seed}, {name}: {cool:.1f} at 300 K, {hot:.1f} at 600 K, {both:.1f} meV/Å on both", flush=True)


if __name__ == "__main__":
    main()
