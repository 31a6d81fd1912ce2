"""Fine-tunes SevenNet-0 on 30 TiAl frames, on one core, and measures what it learns and what it forgets.

HVDTRAIN_DATA=FOLDER python -m benchmarks.fine_tuning OUTPUT [--model FILE] [--parts fine-tuned scratch replay]

Times are this process's CPU time, so other work on the machine does not shorten a run.
"""

import argparse
import importlib.util
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from hvdtrain.models.importers import read_model

import hvdtrain
from benchmarks.common import REPOSITORY, data_file
from hvdtrain.evaluation import saved_model
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.ranks import SingleProcess

_IN_SEVENN = "pretrained_potentials/SevenNet_0__11Jul2024/checkpoint_sevennet_0.pth"
_TRIAL_EPOCHS = (1, 2, 12)  # the first compiles the kernels and prepares the data


def write_splits(folder: Path) -> None:
    """The defaults for fine-tuning were chosen on the two validation files, so no error is reported on those."""
    splits = {
        "tial": lambda n: {0: "train", 5: "validation"}.get(n % 11, "test"),
        "mptrj": lambda n: {0: "test", 1: "test", 2: "test", 3: "validation"}.get(n % 10, "pool"),
    }
    for name, split_of in splits.items():
        lines, number = data_file(name).read_text().splitlines(keepends=True), 0
        texts: dict[str, str] = {}
        while lines:  # the text is copied, so that no label passes through another writer
            length, split = int(lines[0]) + 2, split_of(number)
            texts[split] = texts.get(split, "") + "".join(lines[:length])
            lines, number = lines[length:], number + 1
        for split, text in texts.items():
            (folder / f"{name}-{split}.xyz").write_text(text)


def errors(model: SavedModel, file: Path, head: str | None = None) -> dict[str, Any]:
    return saved_model.evaluate(model, saved_model.settings_for(model, [str(file)], []), SingleProcess(), None, head)


def force_errors(scores: dict[str, Any]) -> str:
    rmse, mae = (1e3 * scores[f"forces_{kind}"] for kind in ("rmse", "mae"))
    return f"force RMSE {rmse:.1f} and MAE {mae:.1f} meV/Å on {scores['frames']} frames"


def train(config: dict[str, Any], output: Path, *overrides: str) -> tuple[SavedModel, float]:
    started = time.process_time()
    model = hvdtrain.train(config | {"output": output, "device": "cpu"}, overrides).model
    return SavedModel.read(model), time.process_time() - started


def train_for(seconds: float, config: dict[str, Any], folder: Path, name: str) -> Iterator[str]:
    *_, short, long = (train(config, folder / f"{name}/{n}", f"training.epochs={n}")[1] for n in _TRIAL_EPOCHS)
    epochs = int(_TRIAL_EPOCHS[1] + (seconds - short) * (_TRIAL_EPOCHS[2] - _TRIAL_EPOCHS[1]) / (long - short))
    model, spent = train(config, folder / f"{name}/run", f"training.epochs={epochs}")
    scores = errors(model, folder / "tial-test.xyz")
    energy = 1e3 * scores["energy_rmse"]
    yield f"{name}, {epochs} epochs in {spent:.0f} s: {force_errors(scores)}; energy RMSE {energy:.1f} meV/atom"
    yield from (f"  {kind}: {force_errors(own)}" for kind, own in scores["config_types"].items())


def three_lines(folder: Path, base: Path) -> dict[str, Any]:
    return {"data": {"train": folder / "tial-train.xyz"}, "model": {"init_from": base}}


def fine_tuned(folder: Path, base: Path, seconds: float) -> Iterator[str]:
    yield f"untuned: {force_errors(errors(read_model(base), folder / 'tial-test.xyz'))}"
    yield from train_for(seconds, three_lines(folder, base), folder, "fine-tuned")


def scratch(folder: Path, base: Path, seconds: float) -> Iterator[str]:
    """With the settings that were chosen for this material."""
    config = yaml.safe_load((REPOSITORY / "configs/material.yaml").read_text())
    yield from train_for(seconds, config | {"data": {"train": folder / "tial-train.xyz"}}, folder, "scratch")


def replay(folder: Path, base: Path, seconds: float) -> Iterator[str]:
    """Both runs take the default number of epochs, and so the same steps on the TiAl frames."""
    others, config = folder / "mptrj-test.xyz", three_lines(folder, base)
    before = errors(read_model(base), others)
    yield f"MPtrj, untuned: {force_errors(before)}"
    for name, more in {"without replay": {}, "with replay": {"replay": {"files": folder / "mptrj-pool.xyz"}}}.items():
        model, spent = train(config | more, folder / "replay" / name)
        yield f"TiAl, {name}, {spent:.0f} s: {force_errors(errors(model, folder / 'tial-test.xyz'))}"
        for head in model.recipe.heads:
            after = errors(model, others, head=head)
            rise = 1e3 * (after["forces_rmse"] - before["forces_rmse"])
            yield f"MPtrj, {name}, head {head}: {force_errors(after)}; the RMSE rose by {rise:.1f} meV/Å"


PARTS = {"fine-tuned": fine_tuned, "scratch": scratch, "replay": replay}


def sevennet_0() -> Path:
    if (package := importlib.util.find_spec("sevenn")) is None or package.origin is None:
        sys.exit("Install sevenn, or give SevenNet-0's checkpoint with --model.")
    return Path(package.origin).parent / _IN_SEVENN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path, help="SevenNet-0's checkpoint (default: the one in the sevenn package)")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=300, help="of the parts fine-tuned and scratch")
    arguments = parser.parse_args()
    folder, base = arguments.output.absolute(), arguments.model or sevennet_0()
    if used := [str(folder / part) for part in arguments.parts if (folder / part).exists()]:
        sys.exit(f"Remove {', '.join(used)} first: a resumed run would give a wrong time.")
    folder.mkdir(parents=True, exist_ok=True)
    write_splits(folder)
    torch.set_num_threads(1)
    logging.basicConfig(filename=folder / "log", level=logging.INFO, format="%(message)s")
    for part in arguments.parts:
        for line in PARTS[part](folder, base, arguments.seconds):
            print(line, flush=True)


if __name__ == "__main__":
    main()
