"""Which parts of a config the ranks of a job must share, and which are each rank's own business."""

import hashlib
from collections.abc import Mapping
from typing import Any

from hvdtrain.config.loading import with_values
from hvdtrain.config.schema import Config
from hvdtrain.data.store.host_copies import compare_copies
from hvdtrain.models.saving import MODEL_FILE
from hvdtrain.runtime.agreement import require_agreement, require_equal
from hvdtrain.runtime.files import user_path
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.config_values import is_among, values_by_key
from hvdtrain.training.folder.checkpoints import Checkpoints
from hvdtrain.training.folder.files import RunFolder

# Any key that is not listed here must agree, so a new key is safe until somebody has thought about it.
_MAY_DIFFER = (
    "output",  # the writer's counts
    "logging",
    "device",
    "cluster",
    "data.cache",
    "model.kernels",
    "training.max_edges",  # all take the smallest
    "training.max_time",  # a rank that wants to save or stop tells the others
    "training.checkpoint_every",
    "training.keep_checkpoints",
)
# Where these name files, it is their content that must agree.
_MAY_NAME_FILES = (
    "data.train",
    "data.validation",
    "data.test",
    "data.reference_energies",
    "replay.files",
    "model.init_from",
)


def agreed_config(config: Config, ranks: Ranks, more_facts: Mapping[str, Any] | None = None) -> Config:
    """The config to work with, once the ranks have compared theirs, the starting model and `more_facts`."""
    if ranks.size == 1:
        return config
    resumes = False
    if ranks.is_writer and config.model.init_from is not None:
        resumes = bool(Checkpoints(RunFolder(user_path(config.output)).checkpoints).paths())
    report = {
        "facts": dict(more_facts or {}) | _binding_values(config),
        "start": _starting_model(config),
        "resumes": resumes,
        "max_edges": config.training.max_edges,
    }
    reports: list[Any] = ranks.gather(report)
    require_equal([report["facts"] for report in reports])

    if not reports[0]["resumes"]:  # a checkpoint holds the weights and the replayed frames
        name = f"the content of model.init_from ({config.model.init_from})"
        require_equal([{name: report["start"]} for report in reports])
        if config.replay.files:
            compare_copies(config.replay.files, ranks, lambda: None)

    # Evaluation deals whole micro-batches to the ranks, so all must cut them alike.
    limits = [report["max_edges"] for report in reports if report["max_edges"] is not None]
    if limits:
        return with_values(config, {"training.max_edges": min(limits)})
    return config


def require_same_defaults(config: Config, ranks: Ranks) -> None:
    """Compare the configs again after the data have settled the defaults, which one rank may have overridden."""
    require_agreement(ranks, _binding_values(config))


def _binding_values(config: Config) -> dict[str, Any]:
    """The values that all ranks must share, by dotted key."""
    values: dict[str, Any] = {}
    for key, value in values_by_key(config).items():
        if is_among(key, _MAY_DIFFER):
            continue
        names_files = key in _MAY_NAME_FILES and isinstance(value, str | list) and value and value != "fit"
        values[key] = "a path" if names_files else value
    for pattern, settings in values.pop("data.per_file").items():
        for key, value in settings.items():
            values[f"data.per_file.{pattern}.{key}"] = value
    return {"data.per_file": list(config.data.per_file)} | values  # the patterns' order matters


def _starting_model(config: Config) -> str | None:
    """A short text that stands for the content of model.init_from."""
    if config.model.init_from is None:
        return None
    path = user_path(config.model.init_from)
    if path.is_dir():
        path = path / MODEL_FILE
    try:
        with path.open("rb") as file:
            return f"SHA-256 {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    except OSError:
        return "missing or unreadable"
