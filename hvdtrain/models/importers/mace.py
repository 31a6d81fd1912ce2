"""MACE's .model files (Batatia et al., NeurIPS 2022): a pickle of mace-torch's whole module."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.layout import Irrep, LayerLayout, Path
from hvdtrain.models.importers.assembly import assemble, element_symbols
from hvdtrain.models.importers.mace_blocks import check_blocks, read_settings
from hvdtrain.models.importers.modules import children, module_tensors, submodule
from hvdtrain.models.importers.refusals import UnsupportedError, whole_number
from hvdtrain.models.importers.unpickling import Record
from hvdtrain.models.importers.weights import Weights, irreps_entries, read_irreps
from hvdtrain.models.mace import Mace, mace_torch
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import DEFAULT_HEAD

_SCREENING_RATES = (3.2, 0.9423, 0.4028, 0.2016)
# They repeat other settings, or early versions stored them and mace-torch no longer reads them.
_UNREAD = (
    r"num_interactions|radial_embedding\.bessel_fn\.r_max|pair_repulsion_fn\.(r_max|cutoff\.(p|r_max))|.*_zeroed"
    r"|interactions\.\d+\.avg_num_neighbors"
)


def is_mace(content: Any) -> bool:
    return isinstance(content, Record) and (content.name.startswith("mace.") or "MACE" in content.short_name)


def read_mace(module: Record) -> tuple[SavedModel, None]:
    """Return the model of a pickled module, and None for the version, which mace-torch does not store."""
    check_blocks(module)
    weights = Weights(module_tensors(module, "conv_tp"))
    numbers = weights["atomic_numbers"].long()
    elements = element_symbols(numbers.tolist())
    cutoff = weights["r_max"].item()
    heads = _heads(module)
    neighbours = _neighbours(module, weights)
    settings = read_settings(module, weights, len(heads))
    settings["average_neighbours"] = neighbours[0]
    with torch.device("meta"):  # for its shapes, which the weights must bear out before they take any memory
        network = Mace(elements, cutoff, dtype=torch.float64, heads=len(heads), for_loading=True, **settings)
    tensors = _network_tensors(module, weights, network, neighbours)
    if settings.get("agnesi"):
        tensors["basis.radii"] = weights["radial_embedding.distance_transform.covalent_radii"][numbers]

    scale = torch.ones(len(heads))
    shift = torch.zeros(len(heads))
    if module.short_name == "ScaleShiftMACE":
        scale = weights["scale_shift.scale"].expand(len(heads))
        shift = weights["scale_shift.shift"].expand(len(heads))
    energies = weights.take("atomic_energies_fn.atomic_energies", len(heads), len(elements))
    others = {"scale": scale, "reference_energies": energies + shift[:, None]}
    recipe = Recipe("mace", elements, cutoff, "float32", settings, heads=heads)
    if "pair_repulsion" in module.state:
        others["repulsion.radii"] = weights["pair_repulsion_fn.covalent_radii"][numbers]
        recipe = replace(recipe, zbl=True, zbl_form=_zbl_form(weights))
    weights.require_all_used(_UNREAD)
    return assemble(recipe, tensors, others), None


def _heads(module: Record) -> list[str]:
    """Return the names of the heads, with our spelling of the default one unless that name is taken."""
    heads = list(module.state.get("heads") or [DEFAULT_HEAD])
    if DEFAULT_HEAD in heads:
        return heads
    return [DEFAULT_HEAD if head == "Default" else head for head in heads]


def _neighbours(module: Record, weights: Weights) -> list[float]:
    """Return each layer's average number of neighbours, which is a buffer or a plain attribute."""
    averages = []
    for number, block in children(submodule(module, "interactions")).items():
        attribute = block.state.get("avg_num_neighbors")
        averages.append(float(weights.get(f"interactions.{number}.avg_num_neighbors", attribute)))
    return averages


def _network_tensors(module: Record, weights: Weights, network: Mace, neighbours: list[float]) -> dict[str, Tensor]:
    """Return the weights of our network, by way of the one form of the module's that `mace_torch` converts."""
    embedding = "node_embedding.linear.weight"
    theirs = {embedding: weights.take(embedding, *network.shapes["embedding"])}
    for number in range(len(network.layout.layers)):
        theirs |= _interaction(module, weights, network, number)
        theirs |= _product(module, weights, network, number)
        theirs |= _readout(module, weights, network, number)
    try:
        return mace_torch.our_tensors(network, theirs, mace_torch.constants(network, theirs), neighbours)
    except mace_torch.OtherBasisError as error:
        raise UnsupportedError(f"its basis, since {error}") from None


def _interaction(module: Record, weights: Weights, network: Mace, number: int) -> dict[str, Tensor]:
    """Return the tensors of a layer's interaction block, with the radial weights in the order of our paths."""
    layer = network.layout.layers[number]
    prefix = f"interactions.{number}."
    roles = {"linear_up": ("mix_in",), "linear": ("mix_out",), "skip_tp": ("select", "self_connection")}
    tensors = {}
    for name, our_roles in roles.items():
        tensors[f"{name}.weight"] = weights.take(f"{prefix}{name}.weight", _size(network, number, our_roles))

    # In a model that was saved in float32, the basis has a rounded factor.
    rounding = weights["radial_embedding.bessel_fn.prefactor"].item() / math.sqrt(2 / network.cutoff)
    names = [f"conv_tp_weights.layer{level}.weight" for level in range(len(network.radial_sizes))]
    for name, shape in zip(names, pairwise([*network.radial_sizes, layer.radial_width]), strict=True):
        tensors[name] = weights.take(prefix + name, *shape)
    tensors[names[0]] = tensors[names[0]] * rounding
    columns = tensors[names[-1]].split(layer.widths[0], 1)
    places = _path_places(submodule(module, f"{prefix}conv_tp"), layer)
    tensors[names[-1]] = torch.cat([columns[place] for place in places], 1)
    if network.options.density:
        name = "density_fn.layer0.weight"
        tensors[name] = weights.take(prefix + name, network.radial_sizes[0], 1) * rounding
    coefficients = {name: weights[name] for name in weights if name.startswith(f"{prefix}conv_tp._compiled")}
    return {prefix + name: tensor for name, tensor in tensors.items()} | coefficients


def _path_places(product: Record, layer: LayerLayout) -> list[int]:
    """Return where each of our paths has its radial weights. Early versions of mace-torch did not sort them."""
    sources, harmonics, targets = (irreps_entries(product.state[f"irreps_{end}"]) for end in ("in1", "in2", "out"))
    by_message = {}
    for place, instruction in enumerate(product.state["instructions"]):
        source, harmonic, message, mode, has_weight, factor, *_ = instruction.arguments
        path = Path(sources[source][0], harmonics[harmonic][0].degree, targets[message][0])
        if (mode, has_weight) != ("uvu", True) or abs(factor**2 - path.target.components) > 1e-9:
            raise UnsupportedError("a convolution with another normalisation or other weights than e3nn's usual ones")
        by_message[message] = path, place
    if [by_message[message][0] for message in sorted(by_message)] != list(layer.paths):
        raise UnsupportedError("a convolution whose paths are not all those between its irreps, in their order")
    return [by_message[message][1] for message in sorted(by_message)]


def _product(module: Record, weights: Weights, network: Mace, number: int) -> dict[str, Tensor]:
    """Return the tensors of a layer's product block, with weights for each element even if they share them."""
    layer = network.layout.layers[number]
    highest = network.options.correlation
    elements, features = network.shapes["embedding"]
    block = f"products.{number}"
    record = submodule(module, block)
    outputs = read_irreps(submodule(record, "linear").state["irreps_out"])
    if list(outputs.items()) != [(irrep, features) for irrep in layer.outputs]:
        text = " + ".join(f"{width}x{irrep}" for irrep, width in outputs.items())
        raise UnsupportedError(f"the irreps {text} after layer {number}")
    if layer.self_connection and not record.state["use_sc"]:
        raise UnsupportedError(f"a self-connection in layer {number} that is switched off")
    tensors = {
        f"{block}.linear.weight": weights.take(f"{block}.linear.weight", _size(network, number, ("mix_product",)))
    }
    rows = 1 if record.state.get("use_agnostic_product") else elements
    for irrep in layer.outputs:
        for order in range(1, highest + 1):
            basis = f"{block}.symmetric_contractions.contractions.{irrep.degree}.U_matrix_{order}"
            name = mace_torch.product_weights(number, irrep.degree, order, highest)
            tensors[basis] = _basis(weights, basis, irrep, order, network.options.max_ell)
            tensors[name] = weights.take(name, rows, tensors[basis].shape[-1], features).expand(elements, -1, -1)
    return tensors


def _basis(weights: Weights, name: str, irrep: Irrep, order: int, max_ell: int) -> Tensor:
    """Return the module's coefficients for the products of `order` features that give an irrep."""
    stored = weights[name]
    shape = [irrep.components] + [(max_ell + 1) ** 2] * order + [stored.shape[-1]]
    if not stored.any():  # a placeholder where there is no such product, which can have another shape
        return stored.new_zeros(shape)
    return weights.take(name, *shape)


def _readout(module: Record, weights: Weights, network: Mace, number: int) -> dict[str, Tensor]:
    """Return the weights of a layer's readout, which are zero if only the last layer has one."""
    _, features = network.shapes["embedding"]
    heads = network.heads
    only_last = len(children(submodule(module, "readouts"))) == 1
    if only_last and number < len(network.layout.layers) - 1:
        return {f"readouts.{number}.linear.weight": torch.zeros(features * heads, dtype=torch.float64)}
    sizes = {"linear": features * heads}
    if f"layers.{number}.hidden" in network.shapes:
        hidden = network.options.readout_hidden * heads
        sizes = {"linear_1": features * hidden, "linear_2": hidden * heads}
    block = "readouts.0" if only_last else f"readouts.{number}"
    return {
        f"readouts.{number}.{name}.weight": weights.take(f"{block}.{name}.weight", size) for name, size in sizes.items()
    }


def _size(network: Mace, number: int, roles: tuple[str, ...]) -> int:
    """Return the number of our layer's weights that have one of these roles."""
    starts = tuple(f"layers.{number}.{role}." for role in roles)
    return sum(math.prod(shape) for name, shape in network.shapes.items() if name.startswith(starts))


def _zbl_form(weights: Weights) -> dict[str, Any]:
    """Return the fields of the `ZblForm` that gives mace-torch's repulsion."""
    shares = weights.take("pair_repulsion_fn.c", 4).tolist()
    return {
        "coulomb": 14.3996,
        "screening_length": weights["pair_repulsion_fn.a_prefactor"].item() * 0.529,
        "exponent": weights["pair_repulsion_fn.a_exp"].item(),
        "screening": [list(term) for term in zip(shares, _SCREENING_RATES, strict=True)],
        "envelope_order": whole_number("the order of ZBL's envelope", weights["pair_repulsion_fn.p"].item(), most=48),
        "reach": "radii",
        "scaled": True,
    }
