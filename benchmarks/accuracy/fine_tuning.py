"""What SevenNet-0 learns from 30 TiAl frames, and what it forgets.

The defaults for fine-tuning were chosen on frames that are neither trained on nor tested here.
"""

from collections.abc import Iterator
from pathlib import Path

import hvdtrain
from benchmarks.accuracy.scoring import describe, errors, train_for
from benchmarks.harness import Options
from benchmarks.inputs import MPTRJ, TIAL, frame_texts, sevennet_file, write_frames
from hvdtrain.models.importers import read_model
from hvdtrain.models.saving import SavedModel


def beside_a_new_model(options: Options) -> Iterator[str]:
    """Fine-tuning beside a new model, each on one core with the same budget (5 minutes)."""
    train_file, test_file = _tial_files(options)
    yield from describe("As published", errors(read_model(sevennet_file()), test_file))
    for name, start in {"Fine-tuned": {"model": {"init_from": sevennet_file()}}, "From scratch": {}}.items():
        model, effort = train_for(5, start | {"data": {"train": train_file}}, options.folder / name, options)
        yield from describe(f"{name}, {effort}", errors(model, test_file))


def replay(options: Options) -> Iterator[str]:
    """The errors on MPtrj after 100 epochs on TiAl, with and without replay."""
    train_file, test_file = _tial_files(options)
    crystals = list(enumerate(frame_texts(MPTRJ, options)))
    others = write_frames(options.folder / "others.xyz", [text for number, text in crystals if number % 10 < 3])
    pool = write_frames(options.folder / "pool.xyz", [text for number, text in crystals if number % 10 > 3])
    config = {
        "device": options.device,
        "data": {"train": train_file},
        "model": {"init_from": sevennet_file()},
        "training": {"epochs": options.size(100, quick=1)},
    }
    cases = {
        "Without replay": {},
        "Without replay, at its rate": {"optimizer": {"lr": 0.002}},  # replay lowers the default rate
        "With replay": {"replay": {"files": pool}},
    }
    yield from describe("As published, MPtrj", errors(read_model(sevennet_file()), others))
    for name, settings in cases.items():
        model = SavedModel.read(hvdtrain.train(config | settings | {"output": options.folder / name}).model)
        yield from describe(f"{name}, TiAl", errors(model, test_file))
        for head in model.recipe.heads:
            yield from describe(f"{name}, MPtrj, head {head}", errors(model, others, head))


def _tial_files(options: Options) -> tuple[Path, Path]:
    """Write the training and test files. Of each eleven frames, the first is trained on and the sixth is left out."""
    frames = frame_texts(TIAL, options)
    test = [text for number, text in enumerate(frames) if number % 11 not in (0, 5)]
    return write_frames(options.folder / "train.xyz", frames[::11]), write_frames(options.folder / "test.xyz", test)
