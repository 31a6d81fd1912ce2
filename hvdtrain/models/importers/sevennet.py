"""SevenNet's checkpoints (Park et al., arXiv:2402.03789): a config and a state dict."""

import math
import re
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.layout import SCALAR, SILU_GAIN, Irrep
from hvdtrain.models.importers.assembly import element_symbols
from hvdtrain.models.importers.gated import GatedLayer, GatedModel, convert
from hvdtrain.models.importers.refusals import UnsupportedError, checked_version, require_settings, shown, whole_number
from hvdtrain.models.importers.weights import Irreps, Weights, e3nn_order, present_e3nn_sign, product_paths, read_irreps
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import DEFAULT_HEAD

_FIXED = {
    "_model_type": "E3_equivariant_model",
    "interaction_type": "nequip",
    "act_radial": "silu",
    "act_scalar": {"e": "silu", "o": "tanh"},
    "act_gate": {"e": "silu", "o": "tanh"},
    "use_bias_in_linear": False,
    "readout_as_fcn": False,
    "optimize_by_reduce": True,
    "use_modal_node_embedding": False,
}
_ACCELERATORS_CONSTANTS = r".*\.f\.tp\.(f_fx\.module\.c\d*|module\.module\.f\.module\.module\._f\.data)"
_EVERY_IRREP = [Irrep(degree, odd) for degree in range(4) for odd in (False, True)]


def is_sevennet(content: Any) -> bool:
    return isinstance(content, dict) and "model_state_dict" in content and "_type_map" in content.get("config", {})


def read_sevennet(checkpoint: dict[str, Any]) -> tuple[SavedModel, str]:
    config = checkpoint["config"]
    release = checked_version("sevenn", config["version"], (0, 13))
    require_settings(config, _FIXED)
    weights = Weights({_present_name(name): tensor for name, tensor in checkpoint["model_state_dict"].items()})
    numbers = _in_order(config["_type_map"])
    # `chemical_species: univ` begins with ASE's placeholder X, which is no element.
    kept = [place for place, number in enumerate(numbers) if number != 0]
    elements = element_symbols([numbers[place] for place in kept])
    heads = _in_order(config["_modal_map"]) if config.get("use_modality") else [DEFAULT_HEAD]

    count = whole_number("num_convolution_layer", config["num_convolution_layer"], most=64)
    manual = config.get("irreps_manual")
    first = read_irreps(manual[0] if manual else f"{config['channel']}x0e")
    embedding = weights.linear("onehot_to_feature_x.linear.weight", {SCALAR: len(numbers)}, first)[SCALAR]
    layers: list[GatedLayer] = []
    for number in range(count):
        layers.append(_planned(config, weights, number, layers[-1].outputs if layers else first))
        _fill(layers[-1], config, weights, number, len(heads))
    _fill_self_connections(layers, config, weights, kept)

    last = layers[-1].outputs
    hidden = {SCALAR: sum(width * irrep.components for irrep, width in last.items()) // 2}
    modal = len(heads) if config.get("use_modal_output_block") else 1
    to_hidden, bias = _with_heads(weights, "reduce_input_to_hidden", last, hidden, modal)
    to_energy = weights.linear("reduce_hidden_to_energy.linear.weight", hidden, {SCALAR: 1})[SCALAR]
    shape = (len(heads), len(numbers))
    scales, shifts = (weights[f"rescale_atomic_energy.{name}"].expand(shape)[:, kept] for name in ("scale", "shift"))
    model = GatedModel(
        elements,
        float(config["cutoff"]),
        weights["0_convolution.denominator"].item() ** 2,
        embedding[kept],
        layers,
        to_hidden[SCALAR] @ to_energy,
        scales,
        shifts + scales * (bias @ to_energy),
        _basis(config, weights) | ({} if config.get("_normalize_sph", release > (0, 9)) else {"solid_harmonics": True}),
        mirrors=config["is_parity"],
        heads=heads,
    )
    saved = convert(model)
    weights.require_all_used(_ACCELERATORS_CONSTANTS if _is_accelerated(config) else "")
    return saved, config["version"]


def _present_name(name: str) -> str:
    """Before 0.10, modules had other names."""
    name = name.replace(" ", "_").replace("denumerator", "denominator").replace("EdgeEmbedding", "edge_embedding")
    return re.sub("^reducing_nn", "reduce", name)


def _in_order(places: dict[Any, int]) -> list[Any]:
    by_place = {place: key for key, place in places.items()}
    return [by_place[place] for place in range(len(places))]


def _basis(config: dict[str, Any], weights: Weights) -> dict[str, Any]:
    require_settings(config["radial_basis"], {"radial_basis_name": "bessel", "trainable_coeff": True})
    frequencies = weights["edge_embedding.basis_function.coeffs"] * config["cutoff"] / math.pi
    options, envelope = {"frequencies": frequencies.tolist()}, config["cutoff_function"]
    if envelope["cutoff_function_name"] == "XPLOR":
        return options | {"xplor_start": float(envelope["cutoff_on"])}
    require_settings(envelope, {"cutoff_function_name": "poly_cut"})
    return options | {"envelope_order": whole_number("poly_cut_p_value", envelope.get("poly_cut_p_value", 6), 48)}


def _planned(config: dict[str, Any], weights: Weights, number: int, sources: Irreps) -> GatedLayer:
    edge, node = (
        whole_number("lmax", config[key] if config.get(key, -1) > 0 else config["lmax"], most=3, least=0)
        for key in ("lmax_edge", "lmax_node")
    )
    is_last = number == config["num_convolution_layer"] - 1
    paths = product_paths(sources, edge, [SCALAR] if is_last else _EVERY_IRREP, config["is_parity"])
    if manual := config.get("irreps_manual"):
        outputs = read_irreps(manual[number + 1])
        # SevenNet's gate puts the scalars first, and its next layer reads them as if it had not.
        if list(outputs) != sorted(outputs, key=lambda irrep: irrep.degree > 0):
            raise UnsupportedError(f"irreps_manual with scalars after other irreps ({shown(manual[number + 1])})")
    else:
        reached = sorted({path.target for path in paths if path.target.degree <= node}, key=e3nn_order)
        outputs = dict.fromkeys(reached, config["channel"])
    paths = [path for path in paths if path.target.degree <= max(outputs).degree]
    version = config["version"]
    if checked_version("sevenn", version, (0, 13)) >= (0, 11) and version != "0.11.0.dev0":
        paths.sort(key=lambda path: e3nn_order(path.target))
    if _is_accelerated(config):
        return GatedLayer(sources, outputs, paths, present_e3nn_sign)
    return GatedLayer(sources, outputs, paths, partial(weights.sign, f"{number}_convolution.convolution"))


def _is_accelerated(config: dict[str, Any]) -> bool:
    """Whether it was trained with cuEquivariance, FlashTP or OpenEquivariance. Their weights are laid out as e3nn's,
    but their Clebsch–Gordan coefficients are not saved."""
    cuequivariance = config.get("cuequivariance_config") or {}
    return any([cuequivariance.get("use"), config.get("use_flash_tp"), config.get("use_oeq")])


def _fill(layer: GatedLayer, config: dict[str, Any], weights: Weights, number: int, heads: int) -> None:
    basis = len(weights["edge_embedding.basis_function.coeffs"])
    for level, shape in enumerate(pairwise([basis, *config["weight_nn_hidden_neurons"], layer.radial_width])):
        matrix = weights.take(f"{number}_convolution.weight_nn.layer{level}.weight", *shape)
        layer.radial.append(matrix * (SILU_GAIN if level else 1) / math.sqrt(shape[0]))
    layer.radial[-1] /= weights.take(f"{number}_convolution.denominator", 1)

    before, after = (heads if config.get(f"use_modal_self_inter_{side}") else 1 for side in ("intro", "outro"))
    name, mixed = f"{number}_self_interaction", layer.before_gate
    layer.mix_in, bias_in = _with_heads(weights, f"{name}_1", layer.sources, layer.sources, before)
    layer.mix_out, bias_out = _with_heads(weights, f"{name}_2", layer.messages, mixed, after)
    if max(before, after) > 1:
        layer.biases = {"in": bias_in.expand(heads, -1), "out": bias_out.expand(heads, -1)}


def _fill_self_connections(layers: list[GatedLayer], config: dict[str, Any], weights: Weights, kept: list[int]) -> None:
    """The kind `linear` has one matrix, and `nequip` one for each atom type. `kept` are the places of the elements."""
    given = config.get("self_connection_type", "nequip")
    kinds = [given] * len(layers) if isinstance(given, str) else list(given)[: len(layers)]
    if len(kinds) < len(layers) or not set(kinds) <= {"linear", "nequip"}:
        raise UnsupportedError(f"self_connection_type = {shown(given)}")
    for number, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        module, irreps = f"{number}_self_connection_intro", (layer.sources, layer.before_gate)
        if kind == "nequip":
            stacks = weights.linear(f"{module}.fc_tensor_product.weight", *irreps, len(config["_type_map"]))
            layer.by_element = {irrep: stack.transpose(0, 1)[kept] for irrep, stack in stacks.items()}
            continue
        matrices = weights.linear(f"{module}.linear.weight", *irreps)
        if "nequip" in kinds:  # our layers all have one kind, so each element gets a copy
            layer.by_element = {irrep: matrix.expand(len(kept), -1, -1) for irrep, matrix in matrices.items()}
        else:
            layer.skip = matrices


def _with_heads(
    weights: Weights, module: str, inputs: Irreps, outputs: Irreps, heads: int
) -> tuple[dict[Irrep, Tensor], Tensor]:
    """A linear map whose last inputs are a one-hot of the head, if there are several. That is a bias for each."""
    name = f"{module}.linear.weight"
    if heads == 1:
        return weights.linear(name, inputs, outputs), torch.zeros(1, outputs[SCALAR], dtype=torch.float64)
    shapes = {irrep: (width, outputs[irrep]) for irrep, width in inputs.items() if irrep in outputs}
    *blocks, bias = weights.blocks(name, [*shapes.values(), (heads, outputs[SCALAR])])
    roots = {irrep: math.sqrt(inputs[irrep] + heads * (irrep == SCALAR)) for irrep in shapes}
    return {irrep: block / roots[irrep] for irrep, block in zip(shapes, blocks, strict=True)}, bias / roots[SCALAR]
