"""Every config key with its default. The descriptions are also the text of docs/config.md."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from hvdtrain.config import values
from hvdtrain.config.values import Count, CountOrZero, Duration, Paths, Switch
from hvdtrain.targets import ENERGY, STRESS, TARGETS, Target


class Section(BaseModel):
    """A part of the config. It refuses unknown keys, and the docstring of each key is its description."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None else value


def _key_for_each_target(value_type: Any, field_of: Callable[[Target], Any]) -> Any:
    """A section class with one key for each target, which is named after it."""
    fields: dict[str, Any] = {target.name: (value_type, field_of(target)) for target in TARGETS}
    return create_model("TargetKeys", __base__=Section, **fields)


def _name_in_files(target: Target) -> Any:
    names = " or ".join(f"`{name}`" for name in (target.name, *target.aliases))
    return Field(None, description=f"Name of the {target.meaning}. Null takes {names}, also after `REF_` or `dft_`.")


def _loss_weight(target: Target) -> Any:
    meaning = f"Weight of the errors of the {target.name}, in {target.unit}."
    if target in (ENERGY, STRESS):
        meaning += " Unless you set it, it [follows the data](training.md#the-defaults)."
    return Field(target.loss_weight, ge=0, description=meaning)


def _new_loss_weight(target: Target) -> Any:
    return Field(None, ge=0, description=f"The new `loss.{target.name}`; null keeps it.")


_NamesInFiles = _key_for_each_target(str | None, _name_in_files)
_LossWeights = _key_for_each_target(float, _loss_weight)
_NewLossWeights = _key_for_each_target(float | None, _new_loss_weight)
_ANY_TARGET = " or ".join(target.name for target in TARGETS)


class KeysConfig(_NamesInFiles):  # type: ignore[valid-type, misc]
    """The names that the labels have in the files."""

    virial: str | None = None
    """Name of the virial. Null takes `virial` or `virials`, also after `REF_` or `dft_`."""
    weight: str | None = None
    """Name of a frame's weight in the loss. Null takes `weight` or `config_weight`."""
    charge: str | None = None
    """Name of the total charge. Null takes `total_charge`, `tot_charge`, `net_charge` or `charge`."""
    spin: str | None = None
    """Name of the spin multiplicity. Null takes `multiplicity`, `spin_multiplicity`, `total_spin` or `spin`."""


class UnitsConfig(Section):
    """The units of files that state none."""

    energy: values.EnergyUnit | None = None
    """Unit of energies and virials in files that state none: eV, meV, kcal/mol, kJ/mol, Hartree or Rydberg. Null is eV
    where the format [has a usual unit](data.md#units)."""
    length: values.LengthUnit | None = None
    """Unit of positions and cells: Angstrom (if null), Bohr, nm or pm."""
    forces: values.ForceUnit | None = None
    """Unit of forces, such as `Hartree/Bohr` beside positions in Å; null is energy over length."""
    stress: values.StressUnit | None = None
    """GPa, MPa, Pa, kbar, bar, atm or a form like eV/A^3; null is energy over length cubed. A leading minus,
    as in `-kbar`, reads files in which compression is positive."""


class ReadingConfig(Section):
    """How files are read."""

    keys: KeysConfig = KeysConfig()
    units: UnitsConfig = UnitsConfig()
    type_map: list[values.Element] | None = None
    """The elements, in order, of files that only number their atom types: DeePMD's, MTP's and LAMMPS dumps."""
    old_rules: bool = Field(default=False, exclude=True)
    """Reads and splits the data as hvdtrain 0.2 did. It is no key for users: only a checkpoint's defaults set it."""

    @field_validator("old_rules", mode="plain")
    @classmethod
    def _not_for_users(cls, value: Any) -> bool:
        if value is not False:
            raise ValueError("must be left out, since only the checkpoint of an old run sets it")
        return value


class PerFileConfig(ReadingConfig):
    """The settings for the files that match one pattern of `data.per_file`."""

    predicted: Switch | None = None
    head: values.Head | None = None
    weight: float | None = Field(default=None, ge=0)


class DataConfig(ReadingConfig):
    """Which files are read, and how their frames are split and weighted."""

    train: Annotated[Paths, Field(min_length=1)]
    """Training data: a path, glob or folder, or a list of them."""
    validation: float | list[str] = 0.1
    """A fraction of `train`, or files; 0 for none."""
    split_seed: Annotated[int, BeforeValidator(values.whole_number), Field(ge=0, lt=2**32)] | None = 0
    """Decides [which frames](data.md#the-validation-split) that fraction takes."""
    test: Paths = []
    """Files that are each evaluated once, at the end, with the saved model."""
    per_file: dict[str, PerFileConfig] = {}
    """[Settings for the files that match a pattern](data.md#settings-for-some-files): `keys`, `units`, `type_map`,
    `head`, `weight` and `predicted`."""
    config_type_weights: Annotated[dict[str, Annotated[float, Field(ge=0)]], BeforeValidator(values.text_keys)] = {}
    """Multiplies the weight in the loss of the frames with that `config_type`, as in `{surface: 5}`."""
    use_head_key: Switch = True
    """Whether a frame's own `head` key names its head. If false, that key is ignored."""
    use_charge_and_spin: Switch = True
    """Whether a frame's [total charge and spin](data.md#charge-and-spin) count. If false, those keys are ignored."""
    keep_unconverged: Switch = False
    """Keeps the steps of DFT output whose SCF cycle did not converge. They are otherwise left out."""
    skip_unreadable: Switch = False
    """Goes on without files that cannot be read, and names each of them."""
    reference_energies: dict[str, float] | dict[str, dict[str, float]] | str | None = None
    """Energy in eV of each element, by symbol or atomic number; a JSON or YAML file of those; a file of one-atom
    frames; or `fit`. Null takes training frames tagged as isolated atoms. Elements without a value are fitted by least
    squares. With several heads, values go under each head's name, as in
    `{pbe: {H: -1.1}, r2scan: {H: -1.3}}`."""
    cache: str | None = None
    """Folder for prepared data, visible to all nodes. Null is `data` in hvdtrain's cache folder."""

    @field_validator("validation", mode="plain")
    @classmethod
    def _fraction_or_files(cls, value: Any) -> float | list[str]:
        if isinstance(value, str | list) or value is None:
            return values.paths(value) or 0.0
        if not values.is_number(value) or not 0 <= value < 1:
            raise ValueError("must be a fraction from 0 to below 1, or files")
        return float(value)

    @field_validator("reference_energies", mode="plain")
    @classmethod
    def _energies_or_file(cls, value: Any) -> dict[str, float] | dict[str, dict[str, float]] | str | None:
        if value is None or isinstance(value, str):
            return value
        return values.energies_by_element_or_head(value)


def _width(value: Any) -> int:
    """A checked number of channels."""
    width = values.whole_number(value)
    if type(width) is not int or not 1 <= width <= 4096:
        raise ValueError("must be a whole number from 1 to 4096, or a list of them")
    return width


class ModelConfig(Section):
    """The network, and the model that it starts from."""

    name: str = "nequip"
    """`nequip`, `mace`, or `package.module:factory` for a model of your own."""
    preset: Literal["fast", "balanced", "accurate"] | None = "balanced"
    """The [form and size of the network](training.md#presets), which replace the defaults below. Any other key of
    `model` overrides it. A model of your own and one that is fine-tuned have none."""
    options: dict[str, Any] = {}
    """Keyword arguments of a factory, or the further options of [`nequip` and `mace`](#the-networks)."""
    cutoff: float = Field(default=5.0, gt=0, le=50)
    """Atoms closer than this, in Å, are neighbours."""
    layers: Count = Field(default=4, le=32)
    """Interaction layers. For `mace` the default is 2."""
    l_max: CountOrZero = Field(default=2, le=3)
    """Highest rotation order of the features, from 0 to 3. For `mace` the default is 1."""
    features: int | list[int] = 32
    """Channels of each rotation order and parity, or a list with one number for each order, such as `[128, 64, 32]`.
    A list also sets `l_max`. Multiples of 16 are fastest, and odd numbers slowest."""
    parity: Switch = False
    """Whether features of both parities are kept for each rotation order."""
    radial_hidden: list[Annotated[Count, Field(le=4096)]] = [64, 64]
    """Widths of the radial network's hidden layers. For `mace` the default is [64, 64, 64]."""
    radial_basis: Count = Field(default=6, le=256)
    """Functions of the distance that the radial network starts from."""
    radial_knots: Annotated[Count, Field(ge=8, le=1024)] | None = 64
    """The radial network is evaluated at this many distances and joined by a cubic spline. Null evaluates it for
    every pair, as nequip does, which is much slower."""
    self_connections: Annotated[Count, Field(le=4096)] | None = 4
    """Matrices from which each element mixes its own self-connection. Null is one for each scalar channel, as in
    nequip."""
    products: Count = Field(default=1, le=3)
    """The most factors in the [products of messages](#the-networks) that each layer of `nequip` forms, up to 3. With 1
    it forms none, as in nequip."""
    first_l_max: Annotated[CountOrZero, Field(le=6)] | None = None
    """With products, the highest rotation order of the first layer's messages, up to 6. Null is `l_max` plus 2."""
    radial_decay: Switch = False
    """Makes the radial functions of `nequip` smaller and smoother beyond the data's bond length."""
    kernels: Literal["auto", "fused", "torch"] = "auto"
    """`auto` takes the fused kernels and says so if it must fall back to plain torch. `fused` insists, and
    is refused for a model that has none."""
    zbl: Switch = False
    """Adds a fixed nuclear repulsion between atoms that are closer than their covalent radii."""
    repulsive_core: Switch = True
    """Hands atoms that are more crowded than in any training frame over to
    [a repulsion](training.md#the-repulsive-core). When fine-tuning, the default is the first model's. For a model of
    your own, it is that of `zbl`."""
    init_from: str | None = None
    """A model to [fine-tune](fine-tuning.md): a saved one, or any file that `hvdtrain import` reads. The architecture
    then comes from it, and the optimizer and the loss have [other defaults](fine-tuning.md#defaults)."""
    init_head: values.Head | None = None
    """The head of that model from which new heads start. Null takes the one that the calculator would."""
    freeze: list[str] = []
    """Parameters that are not trained, by name or pattern, as in `[embedding, layers.0]`."""

    @model_validator(mode="before")
    @classmethod
    def _l_max_of_a_list(cls, value: Any) -> Any:
        features = value.get("features") if isinstance(value, dict) else None
        if isinstance(features, list) and 1 <= len(features) <= 4:
            return {"l_max": len(features) - 1} | value
        return value

    @field_validator("features", mode="plain")
    @classmethod
    def _one_width_or_one_per_degree(cls, value: Any, info: ValidationInfo) -> int | list[int]:
        if not isinstance(value, list):
            return _width(value)
        widths = [_width(width) for width in value]
        if "l_max" in info.data and len(widths) != info.data["l_max"] + 1:  # a wrong l_max has its own message
            raise ValueError("must have one number for each rotation order from 0 to model.l_max, which is at most 3")
        return widths

    @field_validator("options")
    @classmethod
    def _can_be_saved(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(options)
        except (TypeError, ValueError):
            raise ValueError("must hold only numbers, text, lists and mappings, since it is saved") from None
        return options


class ReplayConfig(Section):
    """The frames that keep a fine-tuned model from forgetting."""

    files: Paths = []
    """Frames to [replay](fine-tuning.md#replay) during fine-tuning. They need no labels."""
    frames: Count = 500
    """How many of them are taken. Those that are richest in the elements of `data.train` come first."""
    batch_size: Count = 4
    """Replayed frames that join each step, over all ranks."""
    weight: float = Field(default=0.1, gt=0)
    """Weight of their loss, beside 1 for the frames of `data.train`."""
    head: values.Head | None = None
    """The head of `model.init_from` that labels them. Null takes its head `replay`, or else the one from which the new
    heads start."""

    @model_validator(mode="after")
    def _has_files(self) -> "ReplayConfig":
        if not self.files and any(value != type(self).model_fields[key].default for key, value in self):
            raise ValueError("must have files, or its other keys would have no effect")
        return self


class LossConfig(_LossWeights):  # type: ignore[valid-type, misc]
    """The penalty of an error, and each target's weight."""

    kind: Literal["mse", "mae", "huber"] = "huber"
    """How an error is penalised. For a model of your own the default is `mse`, and for an imported one `mae`."""
    huber_delta: float = Field(default=0.01, gt=0)
    """Where the Huber loss turns from quadratic to linear. Unless you set it, it
    [follows the data](training.md#the-defaults)."""

    @property
    def weights(self) -> dict[str, float]:
        return {target.name: getattr(self, target.name) for target in TARGETS}

    @model_validator(mode="after")
    def _something_to_learn(self) -> "LossConfig":
        if not any(self.weights.values()):
            raise ValueError(f"must give {_ANY_TARGET} a weight above zero")
        return self


class OptimizerConfig(Section):
    """The rule that turns a gradient into a change of the weights."""

    name: Literal["adam", "adamw", "muon", "soap"] = "soap"
    """The update rule. `muon` takes Muon for the weight matrices and AdamW for the rest. For an imported model or one
    of your own, the default is `adam`."""
    lr: float = Field(default=0.035, gt=0)
    """The highest learning rate. For `adam` and `adamw` the default is 0.03, and for `muon` 0.01. Unless you set it, it
    [follows the batch](training.md#the-batch)."""
    relative: Switch = False
    """Multiplies each tensor's learning rate by the root mean square of its weights. That suits a model from another
    package, whose tensors differ in size."""
    weight_decay: float = Field(default=0.0, ge=0)
    """An L2 penalty for `adam`; decoupled decay otherwise. Unless you set it, it
    [follows the data](training.md#the-defaults) for `soap`, and is 0 for the others."""
    ridge: float = Field(default=0.0, ge=0)
    """The strength of a [penalty on large weights](training.md#against-overfitting). Unless you set it, it
    [follows the data](training.md#the-defaults)."""
    betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], Field(min_length=2, max_length=2)] | None = None
    """How much of the running means of the gradient and of its square each step keeps. Null is `[0.95, 0.95]` for
    `soap` and `[0.9, 0.999]` for the others. Unless you set it, it [follows the batch](training.md#the-batch)."""
    refresh_every: Count = 10
    """Steps after which `soap` refreshes its bases. Unless you set it, it
    [follows the batch](training.md#the-batch)."""
    largest_step: float | None = Field(default=1.0, gt=0)
    """The furthest that `soap` moves along one direction of its bases in a step, in learning rates. Without a limit,
    the step after a refresh can be thousands of times too long."""
    blocks: Count = 64
    """A tensor with over 32,768 weights is cut into blocks of about the model's size divided by this, so that ranks can
    share its update. `soap` and `muon` treat each block on its own. With 1, no tensor is cut."""


class ScheduleConfig(Section):
    """How the learning rate and the energy's weight change during a run."""

    name: Literal["cosine", "plateau", "constant"] = "cosine"
    """`cosine` falls over `training.epochs`; `plateau` falls when the validation loss stalls."""
    warmup_steps: CountOrZero = 20
    """Steps over which the learning rate rises from zero. A run of under 100 steps has a fifth of its steps."""
    floor: float = Field(default=0.001, ge=0, le=1)
    """The lowest learning rate, as a fraction of `optimizer.lr`."""
    first_energy_weight: float = Field(default=1.0, gt=0, le=1)
    """The energy's weight in the first step, as a fraction of `loss.energy`, to which it rises late in the run. Unless
    you set it, it [follows the data](training.md#the-defaults)."""
    factor: float = Field(default=0.5, gt=0, lt=1)
    """What `plateau` multiplies the learning rate by."""
    patience: Count = 10
    """Epochs without a better loss after which `plateau` acts."""


class SecondStageConfig(_NewLossWeights):  # type: ignore[valid-type, misc]
    """The loss weights and the learning rate for the last part of a run."""

    start: int | float | None = None
    """Switches to this section's settings after this epoch, or this fraction of `training.epochs`, or sooner if
    `training.patience` runs out. Null for no second stage."""
    lr: float | None = Field(default=None, gt=0)
    """The learning rate from which the schedule starts again. Null is a tenth of `optimizer.lr`."""

    @property
    def weights(self) -> dict[str, float]:
        return self.model_dump(include={target.name for target in TARGETS}, exclude_none=True)

    @field_validator("start", mode="plain")
    @classmethod
    def _epoch_or_fraction(cls, value: Any) -> int | float | None:
        is_epoch = type(value) is int and value > 0
        is_fraction = values.is_number(value) and 0 < value < 1
        if value is None or is_epoch or is_fraction:
            return value
        raise ValueError("must be an epoch, or a fraction between 0 and 1")

    @model_validator(mode="after")
    def _has_a_start(self) -> "SecondStageConfig":
        if self.start is None and any(value is not None for _, value in self):
            raise ValueError("must have a start, or its other keys would have no effect")
        return self


class LoggingConfig(Section):
    """The outside tools that receive the metrics."""

    tensorboard: Switch = False
    """Writes TensorBoard events to `tensorboard` in the run folder. Needs the extra `tensorboard`."""
    wandb: str | None = None
    """The Weights & Biases project to log to. Needs the extra `wandb`; `WANDB_*` variables set the rest."""


class TrainingConfig(Section):
    """The batches, the length of the run, and its checkpoints."""

    batch_size: int = Field(default=10, json_schema_extra={"typed_as": "auto"})
    """Frames per optimizer step, over all ranks. `auto` [grows with the training frames](training.md#the-batch), and
    never depends on the ranks."""
    max_edges: Count | None = None
    """Cuts a rank's share into micro-batches of at most this many edges. It saves memory and does not
    change the result. Unless you set it, it [follows the batch](training.md#the-batch)."""
    split_above: Count | None = None
    """Frames with more edges are each [split over all ranks](clusters.md#large-structures). It saves memory and does
    not change the result."""
    epochs: Count = 100
    """Passes over the training frames."""
    budget: Duration | None = None
    """Sets `epochs`, once, so that the run [takes about this long](training.md#a-time-budget)."""
    patience: Count | None = None
    """Ends the run after this many epochs without a better validation loss."""
    ema_decay: float | None = Field(default=0.998, ge=0, lt=1)
    """Decay of the weights' moving average, which is what is validated and saved; 0 or null for none. Unless you set
    it, it [follows the batch](training.md#the-batch)."""
    clip_norm: float | None = Field(default=0.05, gt=0)
    """Largest norm of a step's whole gradient; null for no limit. The default is so low that it evens out
    the early steps, which Adam would otherwise remember for long."""
    checkpoint_every: int | str = "10m"
    """A duration, or a number of steps."""
    keep_checkpoints: Count = Field(default=3, ge=2)
    """How many of the newest checkpoints are kept."""
    max_time: Duration | None = None
    """Saves and stops this long after the command started. The same command resumes."""

    @model_validator(mode="before")
    @classmethod
    def _auto_is_the_default(cls, value: Any) -> Any:
        batch_size = value.get("batch_size") if isinstance(value, dict) else None
        if isinstance(batch_size, str) and batch_size.strip().lower() == "auto":
            return {key: setting for key, setting in value.items() if key != "batch_size"}
        return value

    @field_validator("batch_size", mode="plain")
    @classmethod
    def _frames(cls, value: Any) -> int:
        frames = values.whole_number(value)
        if type(frames) is not int or frames < 1:
            raise ValueError("must be auto, or a whole number of 1 or more")
        return frames

    @field_validator("checkpoint_every", mode="plain")
    @classmethod
    def _steps_or_duration(cls, value: Any) -> int | str:
        steps = values.whole_number(value)
        if type(steps) is int and steps >= 1:
            return steps
        return values.duration(value)


class ClusterConfig(Section):
    """The network and the time limits of a job on several ranks."""

    timeout: Duration = "10m"
    """How long ranks wait for one that is late at start-up, frozen or cut off, before the job ends."""
    interface: str | None = None
    """Network interface for traffic between nodes, such as `ib0`, under `srun`, `mpirun` or `torchrun`. Null takes
    the variable `HVDTRAIN_INTERFACE`, which also serves the calculator."""
    time_margin: Duration = "2m"
    """The run saves and stops this long before the SLURM job's time limit."""


def _are_different_gpu_ids(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(type(gpu) is int and gpu >= 0 for gpu in value) and len(set(value)) == len(value)


class Config(Section):
    """A whole config."""

    output: str = Field(min_length=1)
    """The run folder."""
    seed: Annotated[int, BeforeValidator(values.whole_number)] = Field(default=0, ge=0, lt=2**32)
    """Decides the first weights and the order of frames."""
    dtype: Literal["float32", "float64"] = "float32"
    """Precision of the network. Reference energies and metrics are always float64."""
    device: str | list[int] = "auto"
    """`auto`, `cpu`, `cuda`, or a list of GPU ids for a node's ranks."""
    data: DataConfig
    model: ModelConfig = ModelConfig()
    replay: ReplayConfig = ReplayConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    training: TrainingConfig = TrainingConfig()
    second_stage: SecondStageConfig = SecondStageConfig()
    logging: LoggingConfig = LoggingConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def second_loss(self) -> LossConfig:
        """The loss of the second stage."""
        return self.loss.model_copy(update=self.second_stage.weights)

    @field_validator("second_stage")
    @classmethod
    def _still_something_to_learn(cls, stage: SecondStageConfig, info: ValidationInfo) -> SecondStageConfig:
        if "loss" in info.data and not any((info.data["loss"].weights | stage.weights).values()):
            raise ValueError(f"must leave {_ANY_TARGET} a weight above zero")
        return stage

    @field_validator("device", mode="plain")
    @classmethod
    def _device(cls, value: Any) -> str | list[int]:
        if value in ("auto", "cpu", "cuda") or _are_different_gpu_ids(value):
            return value
        raise ValueError("must be auto, cpu, cuda, or a list of different GPU ids such as [0, 1]")
