"""Fine-tunes SevenNet-0 on 30 TiAl frames, on one core, and measures what it learns and what it forgets.

HVDTRAIN_DATA=FOLDER python -m benchmarks.fine_tuning OUTPUT [--model FILE] [--parts fine-tuned scratch replay]
"""

import argparse
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import hvdtrain
from benchmarks.common import errors, frame_texts, sevennet_file
from hvdtrain.models.importers import read_model
from hvdtrain.models.saving import SavedModel
from hvdtrain.training.folder.files import RunFolder

_REPLAY_EPOCHS = 100


def write_splits(folder: Path) -> None:
    """The defaults for fine-tuning were chosen on the two validation files, so no error is reported on those."""
    splits = {
        "tial": lambda n: {0: "train", 5: "validation"}.get(n % 11, "test"),
        "mptrj": lambda n: {0: "test", 1: "test", 2: "test", 3: "validation"}.get(n % 10, "pool"),
    }
    for name, split_of in splits.items():
        texts: dict[str, str] = {}
        for number, text in enumerate(frame_texts(name)):
            texts[split_of(number)] = texts.get(split_of(number), "") + text
        for split, text in texts.items():
            (folder / f"{name}-{split}.xyz").write_text(text)


def force_errors(scores: dict[str, Any]) -> str:
    rmse, mae = (1e3 * scores[f"forces_{kind}"] for kind in ("rmse", "mae"))
    return f"force RMSE {rmse:.1f} and MAE {mae:.1f} meV/Å on {scores['frames']} frames"


def train(config: dict[str, Any], output: Path, *overrides: str) -> tuple[SavedModel, float]:
    started = time.monotonic()
    model = hvdtrain.train(config | {"output": output, "device": "cpu"}, overrides).model
    return SavedModel.read(model), time.monotonic() - started


def train_for(seconds: float, config: dict[str, Any], folder: Path, name: str) -> Iterator[str]:
    model, spent = train(config, folder / name, f"training.budget={seconds}s")
    epochs = RunFolder(folder / name).read_status()["epoch"]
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
    yield from train_for(seconds, {"data": {"train": folder / "tial-train.xyz"}}, folder, "scratch")


def replay(folder: Path, base: Path, seconds: float) -> Iterator[str]:
    """All take the same steps on the TiAl frames. Replay changes the default rate, so one run has that alone."""
    others, config = folder / "mptrj-test.xyz", three_lines(folder, base) | {"training": {"epochs": _REPLAY_EPOCHS}}
    cases = {
        "without replay": {},
        "with replay": {"replay": {"files": folder / "mptrj-pool.xyz"}},
        "replay's rate without replay": {"optimizer": {"lr": 0.002}},
    }
    before = errors(read_model(base), others)
    yield f"MPtrj, untuned: {force_errors(before)}"
    for name, more in cases.items():
        model, spent = train(config | more, folder / "replay" / name)
        yield f"TiAl, {name}, {spent:.0f} s: {force_errors(errors(model, folder / 'tial-test.xyz'))}"
        for head in model.recipe.heads:
            after = errors(model, others, head=head)
            rise = 1e3 * (after["forces_rmse"] - before["forces_rmse"])
            yield f"MPtrj, {name}, head {head}: {force_errors(after)}; the RMSE rose by {rise:.1f} meV/Å"


PARTS = {"fine-tuned": fine_tuned, "scratch": scratch, "replay": replay}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path, help="SevenNet-0's checkpoint (default: the one in the sevenn package)")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=300, help="of the parts fine-tuned and scratch")
    arguments = parser.parse_args()
    folder, base = arguments.output.absolute(), arguments.model or sevennet_file()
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
