"""nequip's .ckpt files: Lightning's checkpoints, with the arguments that the model was built from."""

from itertools import product
from typing import Any

from torch import Tensor

from hvdtrain.kernels.layout import SCALAR, Irrep
from hvdtrain.models.importers.gated import convert
from hvdtrain.models.importers.nequip import (
    NEWEST_VERSION,
    Shape,
    gated_model,
    harmonics_up_to,
    one_average,
    require_our_units,
)
from hvdtrain.models.importers.refusals import (
    UnsupportedError,
    checked_version,
    require_known_settings,
    require_settings,
    shown,
    whole_number,
)
from hvdtrain.models.importers.weights import Irreps, read_irreps
from hvdtrain.models.saving import SavedModel

_PREFIX = "model.sole_model.model.func."
_DEFAULTS = {"num_layers": 4, "l_max": 1, "parity": True, "num_features": 32}
_PRESETS = {
    "S": {"num_layers": 2, "l_max": 1, "num_features": [128, 64]},
    "M": {"num_layers": 4, "l_max": 2, "num_features": [128, 64, 32]},
    "L": {"num_layers": 6, "l_max": 3, "num_features": [128, 64, 32, 32]},
    "XL": {"num_layers": 6, "l_max": 4, "num_features": [320, 96, 64, 32, 32]},
}
_FIXED = {
    "categorical_graph_field_embed": None,
    "readout_mlp_hidden_layers_depth": 0,
    "convnet_resnet": False,
    "convnet_nonlinearity_type": "gate",
    "convnet_nonlinearity_scalars": {"e": "silu", "o": "tanh"},
    "convnet_nonlinearity_gates": {"e": "silu", "o": "tanh"},
}
_READ = {
    "_target_", "preset", "type_names", "r_max", "irreps_edge_sh", "feature_irreps_hidden",
    "avg_num_neighbors", "polynomial_cutoff_p", "pair_potential", *_DEFAULTS, *_FIXED,
}  # fmt: skip
_TRAINABLE = {
    "bessel_trainable": "bessel_encode.bessel_weights",
    "per_type_energy_scales_trainable": "per_type_energy_scale_shift.scales",
    "per_type_energy_shifts_trainable": "per_type_energy_scale_shift.shifts",
}
_SHOWN_BY_TENSORS = {
    "type_embed_num_features", "radial_mlp_depth", "radial_mlp_width", "num_bessels", "per_edge_type_cutoff",
    "per_type_energy_scales", "per_type_energy_shifts", "convnet_sc", "learnable_shift", *_TRAINABLE,
}  # fmt: skip
_WITHOUT_EFFECT = {
    "seed",
    "model_dtype",
    "compile_mode",
    "do_derivatives",
    "readout_mlp_hidden_layers_width",
    "readout_mlp_nonlinearity",
}
_TRAINING_MODULES = ("NequIPLightningModule", "EMALightningModule", "ConFIGLightningModule", "EMAConFIGLightningModule")
_ACCELERATORS = ("enable_OpenEquivariance", "enable_CuEquivariance")  # they change no weight and no result
_PACKAGE_IT = "If it is a NequIP, run `nequip-package build` on this checkpoint and import the package"


def is_nequip_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and "state_dict" in content and "info_dict" in content.get("hyper_parameters", {})


def read_nequip_checkpoint(checkpoint: dict[str, Any]) -> tuple[SavedModel, str]:
    """Return the model in a checkpoint, and the version of nequip that wrote it."""
    info = checkpoint["hyper_parameters"]["info_dict"]
    version = info["versions"]["nequip"]
    release = checked_version("nequip", version, NEWEST_VERSION)
    require_our_units(info["data"]["_target_"])
    arguments = _without_modifiers(checkpoint["hyper_parameters"]["model"])
    trainer = info["training_module"]["_target_"]
    # Others, such as the schedule-free one, keep weights that are not those to evaluate.
    if _nequips_name(trainer) not in _TRAINING_MODULES:
        raise UnsupportedError(f"the training module {shown(trainer)}", _PACKAGE_IT)
    shape = _shape(arguments, release)
    return convert(gated_model(shape, _evaluated_tensors(checkpoint["state_dict"], arguments))), version


def _nequips_name(target: str) -> str | None:
    """Return the last part of a dotted name, or None if another package defines it."""
    return target.rpartition(".")[2] if target.startswith("nequip.") else None


def _without_modifiers(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the builder inside `nequip.model.modify`, as far as the modifiers leave them."""
    if _nequips_name(arguments["_target_"]) != "modify":
        return arguments
    if not isinstance(arguments["modifiers"], list):
        raise UnsupportedError("modifiers for each of several models", _PACKAGE_IT)
    inner = dict(_without_modifiers(arguments["model"]))
    for modifier in arguments["modifiers"]:
        if modifier["modifier"] == "modify_PerTypeScaleShift":  # the new values are among the tensors
            inner["per_type_energy_scales_trainable"] = modifier.get("scales_trainable", False)
            inner["per_type_energy_shifts_trainable"] = modifier.get("shifts_trainable", False)
        elif modifier["modifier"] not in _ACCELERATORS:
            raise UnsupportedError(f"the modifier {shown(modifier['modifier'])}", _PACKAGE_IT)
    return inner


def _shape(arguments: dict[str, Any], release: tuple[int, ...]) -> Shape:
    """Return the shape that the arguments of one of nequip's builders describe."""
    builder = _nequips_name(arguments["_target_"])
    if builder not in ("NequIPGNNModel", "PresetNequIPGNNModel", "FullNequIPGNNModel"):
        raise UnsupportedError(f"the model builder {shown(arguments['_target_'])}", _PACKAGE_IT)
    require_known_settings(arguments, _READ | _SHOWN_BY_TENSORS | _WITHOUT_EFFECT)
    require_settings(arguments, _FIXED)
    if builder == "FullNequIPGNNModel":
        harmonics = arguments["irreps_edge_sh"]
        harmonics = harmonics_up_to(harmonics) if isinstance(harmonics, int) else read_irreps(harmonics)
        hidden = [read_irreps(irreps) for irreps in arguments["feature_irreps_hidden"]]
    else:
        preset: dict[str, Any] = {}
        if builder == "PresetNequIPGNNModel":
            preset = {"parity": False} | _PRESETS[arguments["preset"].upper()]
        harmonics, hidden = _irreps(_DEFAULTS | preset | arguments, release)
    return Shape(
        type_names=list(arguments["type_names"]),
        cutoff=float(arguments["r_max"]),
        harmonics=harmonics,
        hidden=hidden,
        neighbours=one_average(arguments.get("avg_num_neighbors")),
        envelope_order=arguments.get("polynomial_cutoff_p", 6),
        zbl_envelope_order=_zbl_envelope_order(arguments, release),
    )


def _zbl_envelope_order(arguments: dict[str, Any], release: tuple[int, ...]) -> float | None:
    """Return the order of the envelope of the model's ZBL term, or None if it has no such term."""
    pair = arguments.get("pair_potential")
    if not pair:
        return None
    if _nequips_name(pair["_target_"]) != "ZBL":
        raise UnsupportedError(f"the pair potential {shown(pair['_target_'])}")
    require_known_settings(pair, {"_target_", "units", "chemical_species", "polynomial_cutoff_p"})
    # Before nequip 0.17, ZBL had no envelope of its own and used that of the radial basis.
    settings = pair if release >= (0, 17) else arguments
    return settings.get("polynomial_cutoff_p", 6)


def _irreps(arguments: dict[str, Any], release: tuple[int, ...]) -> tuple[Irreps, list[Irreps]]:
    """Return the harmonics and each layer's features.

    Before nequip 0.16, `parity: false` meant that nothing is odd, and `parity: true` put all even irreps before the odd
    ones.
    """
    is_early = release < (0, 16)
    harmonics = harmonics_up_to(arguments["l_max"], mirrors=arguments["parity"] or not is_early)
    features = arguments["num_features"]
    widths = [features] * len(harmonics) if isinstance(features, int) else features
    irreps = list(harmonics)
    if arguments["parity"]:
        irreps = [Irrep(degree, odd) for degree, odd in product(range(len(harmonics)), (False, True))]
        if is_early:
            irreps.sort(key=lambda irrep: irrep.odd)
    hidden = {irrep: widths[irrep.degree] for irrep in irreps}
    layers = whole_number("num_layers", arguments["num_layers"], most=64)
    return harmonics, [hidden] * (layers - 1) + [{SCALAR: widths[0]}]


def _evaluated_tensors(state: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors that nequip would evaluate and package: the moving averages, if there are any."""
    tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in state.items() if name.startswith("model.")}
    if not state.get("ema._extra_state", {}).get("is_holding_ema_weights"):  # during validation the model holds them
        return tensors
    trainable = [name for key, name in _TRAINABLE.items() if arguments.get(key)]
    names = [name for name in tensors if name.endswith(".weight") or name in trainable]
    names = [name for name in names if tensors[name].numel()]
    count = len([name for name in state if name.startswith("ema.ema_weight_")])
    averages = [state[f"ema.ema_weight_{place}"] for place in range(count)]
    if [tensors[name].shape for name in names] != [average.shape for average in averages]:
        raise UnsupportedError("averaged weights that do not match its parameters", _PACKAGE_IT)
    return tensors | dict(zip(names, averages, strict=True))
