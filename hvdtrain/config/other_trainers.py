"""Recognising the config of another trainer, and naming hvdtrain's key for each of its keys that has one."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hvdtrain.config.schema import Config
from hvdtrain.runtime.text import shortened

_MOST_NAMED = 30  # of the keys that have no counterpart


class _Trainer(NamedTuple):
    """Another trainer's command, and the keys by which its config is known."""

    command: str
    keys: dict[str, str]  # its key, or the end of its dotted key, and ours
    marks: tuple[str, ...] = ()  # more keys that only it has


_SHARED_KEYS = {
    "r_max": "model.cutoff",
    "batch_size": "training.batch_size",
    "seed": "seed",
    "ema_decay": "training.ema_decay",
    "default_dtype": "dtype",
    "device": "device",
    "weight_decay": "optimizer.weight_decay",
    "lr": "optimizer.lr",
    "wandb_project": "logging.wandb",
}
_MACE = _Trainer(
    "mace_run_train",
    _SHARED_KEYS
    | {
        "name": "output",
        "work_dir": "output",
        "model": "model.name: mace",
        "train_file": "data.train",
        "valid_file": "data.validation",
        "valid_fraction": "data.validation",
        "test_file": "data.test",
        "test_dir": "data.test",
        "E0s": "data.reference_energies (`average` is `fit`)",
        "energy_key": "data.keys.energy",
        "forces_key": "data.keys.forces",
        "stress_key": "data.keys.stress",
        "virials_key": "data.keys.virial",
        "total_charge_key": "data.keys.charge",
        "total_spin_key": "data.keys.spin",
        "config_type_weights": "data.config_type_weights",
        "heads": "data.per_file, with a `head` for each file",
        "num_interactions": "model.layers",
        "num_channels": "model.features",
        "max_L": "model.l_max",
        "hidden_irreps": "model.features and model.l_max",
        "max_ell": "model.options.max_ell",
        "correlation": "model.options.correlation",
        "num_cutoff_basis": "model.options.envelope_order",
        "MLP_irreps": "model.options.readout_hidden",
        "distance_transform": "model.options.agnesi",
        "num_radial_basis": "model.radial_basis",
        "radial_MLP": "model.radial_hidden",
        "pair_repulsion": "model.zbl",
        "foundation_model": "model.init_from",
        "foundation_head": "model.init_head",
        "pt_train_file": "replay.files",
        "num_samples_pt": "replay.frames",
        "weight_pt_head": "replay.weight",
        "loss": "loss.kind",
        "huber_delta": "loss.huber_delta",
        "energy_weight": "loss.energy",
        "forces_weight": "loss.forces",
        "stress_weight": "loss.stress",
        "virials_weight": "loss.stress",
        "optimizer": "optimizer.name",
        "scheduler": "schedule.name",
        "lr_factor": "schedule.factor",
        "scheduler_patience": "schedule.patience",
        "max_num_epochs": "training.epochs",
        "patience": "training.patience",
        "ema": "training.ema_decay",
        "clip_grad": "training.clip_norm",
        "swa": "second_stage.start",
        "stage_two": "second_stage.start",
        "start_swa": "second_stage.start",
        "start_stage_two": "second_stage.start",
        "swa_lr": "second_stage.lr",
        "stage_two_lr": "second_stage.lr",
        "swa_energy_weight": "second_stage.energy",
        "swa_forces_weight": "second_stage.forces",
        "swa_stress_weight": "second_stage.stress",
        "stage_two_energy_weight": "second_stage.energy",
        "stage_two_forces_weight": "second_stage.forces",
        "stage_two_stress_weight": "second_stage.stress",
    },
    marks=("restart_latest", "amsgrad", "valid_batch_size", "scaling", "save_cpu", "error_table"),
)
# Version 0.6 has flat keys, and later versions have sections.
_NEQUIP = _Trainer(
    "nequip-train",
    _SHARED_KEYS
    | {
        "root": "output",
        "run_name": "output",
        "dataset_file_name": "data.train",
        "validation_dataset_file_name": "data.validation",
        "n_val": "data.validation, as a fraction",
        "split_dataset.file_path": "data.train",
        "split_dataset.val": "data.validation",
        "train_file_path": "data.train",
        "val_file_path": "data.validation",
        "test_file_path": "data.test",
        "dataset_seed": "data.split_seed",
        "data.seed": "data.split_seed",
        "key_mapping": "data.keys",
        "per_species_rescale_shifts": "data.reference_energies",
        "per_type_energy_shifts": "data.reference_energies",
        "cutoff_radius": "model.cutoff",
        "num_layers": "model.layers",
        "l_max": "model.l_max",
        "num_features": "model.features",
        "parity": "model.parity",
        "num_basis": "model.radial_basis",
        "num_bessels": "model.radial_basis",
        "PolynomialCutoff_p": "model.options.envelope_order",
        "polynomial_cutoff_p": "model.options.envelope_order",
        "invariant_layers": "model.radial_hidden",
        "invariant_neurons": "model.radial_hidden",
        "radial_mlp_depth": "model.radial_hidden",
        "radial_mlp_width": "model.radial_hidden",
        "pair_potential": "model.zbl",
        "model_dtype": "dtype",
        "loss_coeffs": "loss.energy, loss.forces and loss.stress",
        "loss.coeffs": "loss.energy, loss.forces and loss.stress",
        "learning_rate": "optimizer.lr",
        "optimizer_name": "optimizer.name",
        "optimizer._target_": "optimizer.name",
        "optimizer_weight_decay": "optimizer.weight_decay",
        "lr_scheduler_name": "schedule.name",
        "scheduler._target_": "schedule.name",
        "lr_scheduler_patience": "schedule.patience",
        "scheduler.patience": "schedule.patience",
        "lr_scheduler_factor": "schedule.factor",
        "scheduler.factor": "schedule.factor",
        "max_epochs": "training.epochs",
        "max_time": "training.max_time",
        "early_stopping_patiences": "training.patience",
        "use_ema": "training.ema_decay",
        "max_gradient_norm": "training.clip_norm",
        "gradient_clip_val": "training.clip_norm",
    },
    marks=("run", "trainer", "training_module", "chemical_symbols", "model_builders", "n_train", "dataset"),
)


def explain_other_trainers_config(content: Mapping[str, Any]) -> str | None:
    """What to say after the name of a config that is another trainer's, or None if it is not."""
    if "output" in content:  # neither has that key
        return None
    trainer = max((_MACE, _NEQUIP), key=lambda trainer: _evidence(content, trainer))
    if _evidence(content, trainer) < 2:
        return None
    counterparts = dict(_counterparts(content, trainer, prefix=""))
    lines = [f"is a config of {trainer.command}, which hvdtrain does not read. These are hvdtrain's keys for it:"]
    lines += [f"  {shortened(theirs)} → {ours}" for theirs, ours in counterparts.items() if ours][:200]
    others = [shortened(theirs) for theirs, ours in counterparts.items() if not ours and "." not in theirs]
    if others:
        lines += textwrap.wrap(f"It has none for {', '.join(others[:_MOST_NAMED])}.", 110)
    lines.append("Only `output` and `data.train` are needed. Try those alone first: the defaults are tuned.")
    return "\n".join(lines)


def _evidence(content: Mapping[str, Any], trainer: _Trainer) -> int:
    """How many keys at the top are that trainer's and not ours."""
    only_theirs = {*trainer.keys, *trainer.marks} - Config.model_fields.keys()
    return len(content.keys() & only_theirs)


def _counterparts(section: Mapping[str, Any], trainer: _Trainer, prefix: str) -> Iterator[tuple[str, str | None]]:
    """Each dotted key of the section, with ours for it if there is one."""
    for key, value in section.items():
        name = f"{prefix}{key}"
        with_section = ".".join(name.split(".")[-2:])
        ours = trainer.keys.get(with_section) or trainer.keys.get(key)
        if ours is None and isinstance(value, Mapping):
            yield from _counterparts(value, trainer, f"{name}.")
        else:
            yield name, ours


def our_key_for(key: str) -> str | None:
    """hvdtrain's name for a key of another trainer."""
    return _MACE.keys.get(key) or _NEQUIP.keys.get(key)
