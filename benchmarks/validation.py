"""How far validation errors flatter a model if single MD steps are held out, and if blocks of them are.

The first 1,000 steps of MD17's ethanol are the data. The last 500, which are well apart from those, are the test.
"""

import argparse
import logging
import os
from pathlib import Path

import numpy as np

import hvdtrain

ARRAYS = ("R", "E", "F")


def write_steps(source: dict, steps: np.ndarray, path: Path) -> str:
    np.savez(path, z=source["z"], **{name: source[name][steps] for name in ARRAYS})
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    folder = parser.parse_args().output
    folder.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(level=logging.ERROR)
    source = np.load(Path(os.environ["HVDTRAIN_DATA"]) / "formats/ethanol.npz")
    test = write_steps(source, np.arange(1500, 2000), folder / "test.npz")
    # Shuffled steps are no trajectory, so they are held out one by one.
    orders = {"single steps": np.random.RandomState(0).permutation(1000), "blocks": np.arange(1000)}
    print("Held out, seed: force MAE in meV/Å on the validation frames, and on the test frames")
    for name, steps in orders.items():
        train = write_steps(source, steps, folder / f"{name}.npz")
        for seed in range(3):
            data = {"train": train, "test": test, "units": {"energy": "kcal/mol"}, "split_seed": seed}
            config = {"output": folder / f"{name} {seed}", "seed": seed, "data": data}
            errors = hvdtrain.train(config, ["model.preset=fast", "training.epochs=10"]).errors
            validation, on_test = errors["validation"]["forces_mae"], errors["test"][test]["forces_mae"]
            print(f"{name}, {seed}: {1000 * validation:.1f}, {1000 * on_test:.1f}", flush=True)


if __name__ == "__main__":
    main()
