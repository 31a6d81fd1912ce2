"""`hvdtrain distill`: labelling frames with a teacher, training a student on them, and measuring it."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import load_config, with_values
from hvdtrain.config.presets import has_presets
from hvdtrain.config.schema import Config
from hvdtrain.data.heads import chosen_head
from hvdtrain.data.store.prepared import digest
from hvdtrain.distillation.widening import Labeller, Widening
from hvdtrain.evaluation.evaluate_files import evaluate, frames_to_predict
from hvdtrain.jobs import HorovodTrainer
from hvdtrain.models.fingerprint import fingerprint
from hvdtrain.models.saving import SavedModel
from hvdtrain.reporting.console import error_summary
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.files import explained_write, user_path, write_atomically
from hvdtrain.runtime.ranks import Ranks, on_writer
from hvdtrain.training.folder.files import RunFolder

log = logging.getLogger(__name__)

_TRIAL_SHARE = 0.1  # the student's own MD has so many frames, for each that is made for training
_MOST_ATOMS = 500  # of a frame that MD starts from, unless all have more


@dataclass(frozen=True)
class Lesson:
    """What the command line adds to the config."""

    teacher: str
    head: str | None
    trust_code: bool
    frames: int  # to make
    temperature: float


class Distillation:
    """One student. The teacher's labels are kept in the run's folder, so the same command resumes the work."""

    def __init__(self, teacher: SavedModel, lesson: Lesson, config: Config, ranks: Ranks) -> None:
        self._teacher = teacher
        self._lesson = lesson
        self._config = config
        self._ranks = ranks
        self._head = chosen_head(teacher.recipe.heads, lesson.head, lesson.teacher, "--head")
        self._run = RunFolder(user_path(config.output).absolute())
        self._folder = self._run.path / "teacher"
        self._frames = frames_to_predict(teacher, config, ranks, self._head)
        starts = self._frames[self._frames.column("edges") > 0]
        if not len(starts):
            raise InputError("No frame of data.train has two atoms within the teacher's cutoff. Check their units.")
        sizes = starts.column("atoms")
        starts = starts[sizes <= max(_MOST_ATOMS, sizes.min())]
        labeller = Labeller(lesson.teacher, ranks.device, config.model.kernels, lesson.trust_code, head=self._head)
        self._widening = Widening(starts, labeller, lesson.temperature, config.seed, ranks)

    def run(self) -> None:
        """Label, train and measure. If training is asked to stop, the rest waits for the next call."""
        self._label_once()
        outcome = HorovodTrainer(self._students_config()).train()
        if outcome.state != "finished":
            return
        report = {"validation": outcome.errors["validation"]} | self._measured(outcome.model)
        self._write(self._run.path / "distillation.json", json.dumps(report, indent=2))
        log.info("%s", _as_text(report))

    def _label_once(self) -> None:
        """Write the teacher's labels, unless an earlier call has. The record of their origin is written last."""
        origin = {
            "the teacher": [fingerprint(self._teacher), self._head],
            "data.train": digest(self._frames.identities().tolist()),
            "data.validation": self._validation_digest(),
            "--frames": self._lesson.frames,
            "--temperature": self._lesson.temperature,
            "the seed": self._config.seed,
        }
        record = self._folder / "origin.json"
        if on_writer(self._ranks, lambda: self._has_labels(record, origin)):
            return
        self._label(self._config.data.train, "given.xyz")
        if isinstance(self._config.data.validation, list):
            self._label(self._config.data.validation, "validation.xyz")
        rattled = self._widening.rattles(self._lesson.frames // 2)
        md = self._widening.dynamics(self._lesson.frames - self._lesson.frames // 2, self._widening.teacher, "md")
        self._write(self._folder / "rattled.xyz", "".join(rattled))
        self._write(self._folder / "md.xyz", "".join(md))
        log.info("The teacher has labelled %d of your frames, and %d new ones.", len(self._frames), len(rattled + md))
        if len(rattled + md) < 0.9 * self._lesson.frames:
            log.warning("The other frames were inside the teacher's repulsive core. A lower --temperature avoids that.")
        self._write(record, json.dumps(origin))

    def _validation_digest(self) -> str | None:
        """Return what identifies the validation files' frames. A fraction needs no labels of its own."""
        files = self._config.data.validation
        if not isinstance(files, list):
            return None
        frames = frames_to_predict(self._teacher, self._reading(files), self._ranks, self._head)
        return digest(frames.identities().tolist())

    def _has_labels(self, record: Path, origin: dict[str, Any]) -> bool:
        """Return whether the folder has these labels already, and refuse it if it belongs to other work."""
        cure = "Choose another `output`."
        if not record.exists():
            if self._run.status.exists():
                raise InputError(f"{self._run.path} holds a run that is no student's. {cure}")
            with explained_write(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
            return False
        for name, value in json.loads(record.read_text()).items():
            if origin[name] != value:
                raise InputError(f"The labels in {self._folder} were made with another value of {name}. {cure}")
        return True

    def _label(self, files: list[str], name: str) -> None:
        evaluate(self._teacher, self._reading(files), self._ranks, self._folder / name, self._head)

    def _reading(self, files: list[str]) -> Config:
        return with_values(self._config, {"data.train": files})

    def _write(self, path: Path, text: str) -> None:
        on_writer(self._ranks, lambda: write_atomically(path, text.encode()))

    def _students_config(self) -> Config:
        """Return the user's config, with the teacher's files as its data and with `fast` as its default preset."""
        content = self._config.model_dump(exclude_unset=True, warnings=False)
        paths = [self._folder / name for name in ("given.xyz", "rattled.xyz", "md.xyz")]
        files = on_writer(self._ranks, lambda: [str(path) for path in paths if path.stat().st_size])
        kept = ("validation", "split_seed", "cache", "config_type_weights")
        data = {key: value for key, value in content["data"].items() if key in kept}
        if isinstance(self._config.data.validation, list):
            data["validation"] = [str(self._folder / "validation.xyz")]
        content["data"] = data | {"train": files, "use_head_key": False, "per_file": {"*.xyz": {"predicted": True}}}
        if has_presets(self._config.model):
            content["model"] = {"preset": "fast"} | content.get("model", {})
        return load_config(content)

    def _measured(self, path: Path) -> dict[str, Any]:
        """Return the student's errors against the teacher in its own MD, and both models' against any labels."""
        ranks = self._ranks
        student = SavedModel.read(path, trust_code=True)  # any factory is the config's own
        head = student.recipe.heads[0]
        planned = max(1, round(_TRIAL_SHARE * self._lesson.frames))
        driver = Labeller(path, ranks.device, self._config.model.kernels, trust_code=True, head=head)
        texts = self._widening.dynamics(planned, driver, "student-md")
        report: dict[str, Any] = {"md_frames": len(texts), "md_frames_planned": planned, "md": None}
        if texts:
            file = self._folder / "student-md.xyz"
            self._write(file, "".join(texts))
            reading = with_values(self._students_config(), {"data.train": [str(file)]})
            report["md"] = evaluate(student, reading, ranks, None, head)
            report["md_force_rms"] = frames_to_predict(student, reading, ranks, head).force_rms()

        report["labels"] = {}
        for key, files in self._config.data.model_dump(include={"train", "validation", "test"}).items():
            if not isinstance(files, list) or not files:
                continue
            reading = self._reading(files)
            if frames_to_predict(self._teacher, reading, ranks, self._head).column("labelled").any():
                report["labels"][key] = {
                    "student": evaluate(student, reading, ranks, None, head),
                    "teacher": evaluate(self._teacher, reading, ranks, None, self._head),
                }
        return report


def _as_text(report: dict[str, Any]) -> str:
    lines = ["The student's RMSE against the teacher:"]
    if report["validation"]:
        lines.append(f"  on validation frames: {error_summary(report['validation'])}")
    if report["md"]:
        share = report["md"]["forces_rmse"] / report["md_force_rms"]
        lines.append(f"  in its own MD: {error_summary(report['md'])}; that is {share:.1%} of the forces' RMS")
    if report["md_frames"] < report["md_frames_planned"]:
        lines.append(
            f"  Its MD gave only {report['md_frames']} of {report['md_frames_planned']} frames before it ran into a "
            "repulsive core. Use more --frames, a longer training or a larger model."
        )
    for key, errors in report["labels"].items():
        lines.append(f"RMSE against the labels of data.{key}:")
        lines += [f"  {name}: {error_summary(of_model)}" for name, of_model in errors.items()]
    return "\n".join(lines)
