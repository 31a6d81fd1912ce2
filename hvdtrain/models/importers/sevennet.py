"""SevenNet's checkpoints (Park et al., arXiv:2402.03789): a config and a state dict."""

import math
import re
from functools import partial
from itertools import pairwise, product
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
_EVERY_IRREP = [Irrep(degree, odd) for degree, odd in product(range(4), (False, True))]
_NEWEST_VERSION = (0, 13)


def is_sevennet(content: Any) -> bool:
    return isinstance(content, dict) and "model_state_dict" in content and "_type_map" in content.get("config", {})


def read_sevennet(checkpoint: dict[str, Any]) -> tuple[SavedModel, str]:
    """Return the model in a checkpoint, and the version of SevenNet that wrote it."""
    config = checkpoint["config"]
    release = checked_version("sevenn", config["version"], _NEWEST_VERSION)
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
        sources = layers[-1].outputs if layers else first
        layer = _planned(config, weights, number, sources)
        _fill(layer, config, weights, number, len(heads))
        layers.append(layer)
    _fill_self_connections(layers, config, weights, kept)

    readout, readout_bias = _readout(config, weights, layers[-1].outputs, len(heads))
    shape = (len(heads), len(numbers))
    scales = weights["rescale_atomic_energy.scale"].expand(shape)[:, kept]
    shifts = weights["rescale_atomic_energy.shift"].expand(shape)[:, kept]
    options = _basis(config, weights)
    if not config.get("_normalize_sph", release > (0, 9)):
        options["solid_harmonics"] = True
    model = GatedModel(
        elements=elements,
        cutoff=float(config["cutoff"]),
        neighbours=weights["0_convolution.denominator"].item() ** 2,
        embedding=embedding[kept],
        layers=layers,
        readout=readout,
        scales=scales,
        shifts=shifts + scales * readout_bias,
        options=options,
        mirrors=config["is_parity"],
        heads=heads,
    )
    saved = convert(model)
    weights.require_all_used(_ACCELERATORS_CONSTANTS if _is_accelerated(config) else "")
    return saved, config["version"]


def _readout(config: dict[str, Any], weights: Weights, features: Irreps, heads: int) -> tuple[Tensor, Tensor]:
    """Return the readout's two linear maps as one (channels, 1) matrix, and the bias of each head."""
    hidden = {SCALAR: sum(width * irrep.components for irrep, width in features.items()) // 2}
    biased_heads = heads if config.get("use_modal_output_block") else 1
    to_hidden, bias = _with_heads(weights, "reduce_input_to_hidden", features, hidden, biased_heads)
    to_energy = weights.linear("reduce_hidden_to_energy.linear.weight", hidden, {SCALAR: 1})[SCALAR]
    return to_hidden[SCALAR] @ to_energy, bias @ to_energy


def _present_name(name: str) -> str:
    """Return the name that a tensor has had since SevenNet 0.10, which renamed its modules."""
    name = name.replace(" ", "_").replace("denumerator", "denominator").replace("EdgeEmbedding", "edge_embedding")
    return re.sub("^reducing_nn", "reduce", name)


def _in_order(places: dict[Any, int]) -> list[Any]:
    """Return the keys of a mapping to 0, 1, 2 and so on, in the order of those numbers."""
    by_place = {place: key for key, place in places.items()}
    return [by_place[place] for place in range(len(places))]


def _basis(config: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """Return our options for the radial basis and its envelope."""
    require_settings(config["radial_basis"], {"radial_basis_name": "bessel", "trainable_coeff": True})
    frequencies = weights["edge_embedding.basis_function.coeffs"] * config["cutoff"] / math.pi
    options = {"frequencies": frequencies.tolist()}
    envelope = config["cutoff_function"]
    if envelope["cutoff_function_name"] == "XPLOR":
        return options | {"xplor_start": float(envelope["cutoff_on"])}
    require_settings(envelope, {"cutoff_function_name": "poly_cut"})
    return options | {"envelope_order": whole_number("poly_cut_p_value", envelope.get("poly_cut_p_value", 6), 48)}


def _planned(config: dict[str, Any], weights: Weights, number: int, sources: Irreps) -> GatedLayer:
    """Return a layer with its irreps and paths, and without weights."""
    edge_degree = _highest_degree(config, "lmax_edge")
    node_degree = _highest_degree(config, "lmax_node")
    is_last = number == config["num_convolution_layer"] - 1
    paths = product_paths(sources, edge_degree, [SCALAR] if is_last else _EVERY_IRREP, config["is_parity"])
    manual = config.get("irreps_manual")
    if manual:
        outputs = read_irreps(manual[number + 1])
        # SevenNet's gate puts the scalars first, and its next layer reads them as if it had not.
        if list(outputs) != sorted(outputs, key=lambda irrep: irrep.degree > 0):
            raise UnsupportedError(f"irreps_manual with scalars after other irreps ({shown(manual[number + 1])})")
    else:
        reached = sorted({path.target for path in paths if path.target.degree <= node_degree}, key=e3nn_order)
        outputs = dict.fromkeys(reached, config["channel"])
    paths = [path for path in paths if path.target.degree <= max(outputs).degree]
    version = config["version"]
    if checked_version("sevenn", version, _NEWEST_VERSION) >= (0, 11) and version != "0.11.0.dev0":
        paths.sort(key=lambda path: e3nn_order(path.target))
    if _is_accelerated(config):
        return GatedLayer(sources, outputs, paths, present_e3nn_sign)
    return GatedLayer(sources, outputs, paths, partial(weights.sign, f"{number}_convolution.convolution"))


def _highest_degree(config: dict[str, Any], key: str) -> int:
    """Return `lmax_edge` or `lmax_node`, each of which follows `lmax` unless it is positive."""
    degree = config[key] if config.get(key, -1) > 0 else config["lmax"]
    return whole_number("lmax", degree, most=3, least=0)


def _is_accelerated(config: dict[str, Any]) -> bool:
    """Return whether the model was trained with cuEquivariance, FlashTP or OpenEquivariance.

    Their weights are laid out as e3nn's, but their Clebsch–Gordan coefficients are not saved.
    """
    cuequivariance = config.get("cuequivariance_config") or {}
    return any([cuequivariance.get("use"), config.get("use_flash_tp"), config.get("use_oeq")])


def _fill(layer: GatedLayer, config: dict[str, Any], weights: Weights, number: int, heads: int) -> None:
    """Give a planned layer all its weights but the self-connection."""
    basis = len(weights["edge_embedding.basis_function.coeffs"])
    for level, shape in enumerate(pairwise([basis, *config["weight_nn_hidden_neurons"], layer.radial_width])):
        matrix = weights.take(f"{number}_convolution.weight_nn.layer{level}.weight", *shape)
        layer.radial.append(matrix * (SILU_GAIN if level else 1) / math.sqrt(shape[0]))
    layer.radial[-1] /= weights.take(f"{number}_convolution.denominator", 1)

    heads_in = heads if config.get("use_modal_self_inter_intro") else 1
    heads_out = heads if config.get("use_modal_self_inter_outro") else 1
    name = f"{number}_self_interaction"
    layer.mix_in, bias_in = _with_heads(weights, f"{name}_1", layer.sources, layer.sources, heads_in)
    layer.mix_out, bias_out = _with_heads(weights, f"{name}_2", layer.messages, layer.before_gate, heads_out)
    if max(heads_in, heads_out) > 1:
        layer.biases = {"in": bias_in.expand(heads, -1), "out": bias_out.expand(heads, -1)}


def _fill_self_connections(layers: list[GatedLayer], config: dict[str, Any], weights: Weights, kept: list[int]) -> None:
    """Give all layers their self-connections. `kept` are the places of the elements among the atom types.

    SevenNet's type `linear` has one matrix, and `nequip` one for each atom type.
    """
    setting = config.get("self_connection_type", "nequip")
    connections = [setting] * len(layers) if isinstance(setting, str) else list(setting)[: len(layers)]
    if len(connections) < len(layers) or not set(connections) <= {"linear", "nequip"}:
        raise UnsupportedError(f"self_connection_type = {shown(setting)}")
    for number, (layer, connection) in enumerate(zip(layers, connections, strict=True)):
        module = f"{number}_self_connection_intro"
        irreps = (layer.sources, layer.before_gate)
        if connection == "nequip":
            stacks = weights.linear(f"{module}.fc_tensor_product.weight", *irreps, len(config["_type_map"]))
            layer.by_element = {irrep: stack.transpose(0, 1)[kept] for irrep, stack in stacks.items()}
            continue
        matrices = weights.linear(f"{module}.linear.weight", *irreps)
        if "nequip" in connections:  # our layers all have one kind, so each element gets a copy
            layer.by_element = {irrep: matrix.expand(len(kept), -1, -1) for irrep, matrix in matrices.items()}
        else:
            layer.skip = matrices


def _with_heads(
    weights: Weights, module: str, inputs: Irreps, outputs: Irreps, heads: int
) -> tuple[dict[Irrep, Tensor], Tensor]:
    """Return the matrices of a linear map, and the bias that it adds to the scalars for each head.

    If there are several heads, the map's last inputs are a one-hot of the head, which amounts to that bias.
    """
    name = f"{module}.linear.weight"
    if heads == 1:
        return weights.linear(name, inputs, outputs), torch.zeros(1, outputs[SCALAR], dtype=torch.float64)
    shapes = {irrep: (width, outputs[irrep]) for irrep, width in inputs.items() if irrep in outputs}
    *blocks, bias = weights.blocks(name, [*shapes.values(), (heads, outputs[SCALAR])])
    roots = {irrep: math.sqrt(inputs[irrep]) for irrep in shapes}
    roots[SCALAR] = math.sqrt(inputs[SCALAR] + heads)
    return {irrep: block / roots[irrep] for irrep, block in zip(shapes, blocks, strict=True)}, bias / roots[SCALAR]
