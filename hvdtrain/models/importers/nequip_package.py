"""nequip's .nequip.zip files: a pickle of the whole module, beside source code that is never read."""

import math
import re
from typing import Any

from hvdtrain.models.importers.gated import convert
from hvdtrain.models.importers.modules import (
    attributes,
    children,
    module_tensors,
    require_activation,
    require_known_blocks,
    submodule,
    submodules,
)
from hvdtrain.models.importers.nequip import NEWEST_VERSION, Shape, gated_model, one_average, require_our_units
from hvdtrain.models.importers.refusals import UnsupportedError, checked_version, require_settings, shown
from hvdtrain.models.importers.torch_files import Archive
from hvdtrain.models.importers.unpickling import Record
from hvdtrain.models.importers.weights import irreps_entries, read_irreps
from hvdtrain.models.saving import SavedModel

_MODEL = "model/eager_model.pkl"
_METADATA = "model/package_metadata.txt"
_CONFIG = "model/config.yaml"
_BLOCKS = {
    # nequip's
    "GraphModel", "ForceStressOutput", "SequentialGraphNetwork", "NodeTypeEmbed", "SphericalHarmonicEdgeAttrs",
    "EdgeLengthNormalizer", "BesselEdgeLengthEncoding", "PolynomialCutoff", "ApplyFactor", "ConvNetLayer",
    "InteractionBlock", "AvgNumNeighborsNorm", "TensorProductScatter", "NoOpGhostExchangeModule", "ScalarMLP",
    "ScalarMLPFunction", "ScalarLinearLayer", "PerTypeScaleShift", "ZBL", "_ZBL", "AtomwiseReduce",
    # e3nn's
    "SphericalHarmonics", "Linear", "TensorProduct", "FullyConnectedTensorProduct", "ElementwiseTensorProduct",
    "Gate", "_Sortcut", "Extract", "Activation", "normalize2mom",
    # torch's
    "Embedding", "Sequential", "SiLU", "ModuleList", "ModuleDict",
}  # fmt: skip
_FIXED: dict[str, dict[str, Any]] = {
    "ConvNetLayer": {"resnet": False},
    "NodeTypeEmbed": {"do_categorical_graph_field_embed": False},
    "SphericalHarmonics": {"normalize": True, "normalization": "component"},
    "AtomwiseReduce": {"reduce": "sum", "constant": 1.0},
    "ZBL": {"per_atom_energy_field": "atomic_energy"},
}


def is_nequip_package(archive: Archive) -> bool:
    return _MODEL in archive and _METADATA in archive


def read_nequip_package(archive: Archive) -> tuple[SavedModel, str]:
    """Return the model in a package, and the version of nequip that wrote it."""
    versions = archive.read(_METADATA).decode().partition("\nversions:")[2]
    version = re.findall(r"^ +nequip: '?([\w.+]+)", versions, re.MULTILINE)[0]
    checked_version("nequip", version, NEWEST_VERSION)
    require_our_units(archive.read(_CONFIG).decode())
    models = children(archive.load(_MODEL))
    if len(models) != 1:
        raise UnsupportedError(f"several models in one package ({shown(list(models))})")
    (model,) = models.values()
    require_known_blocks(model, _BLOCKS)
    for _, block in submodules(model):
        require_settings(attributes(block), _FIXED.get(block.short_name, {}))
    network = submodule(model, "model.func")
    tensors = module_tensors(network, "tp_scatter.tp")
    return convert(gated_model(_shape(network), tensors)), version


def _shape(network: Record) -> Shape:
    """Return the shape that the network's blocks have.

    The version is no guide to it, since a fine-tuned package keeps the code of its first one.
    """
    modules = children(network)
    layers = {name: block for name, block in modules.items() if block.short_name == "ConvNetLayer"}
    _require_usual_sequence(list(modules), list(layers))
    cutoff = modules["edge_norm"].state["r_max"]
    if not math.isclose(modules["factor"].state["factor"], 2 * math.pi / cutoff**2):
        raise UnsupportedError("another factor on the radial basis than 2π / r_max²")
    for layer in layers.values():
        _require_usual_activations(submodule(layer, "equivariant_nonlin"))
    return Shape(
        type_names=list(modules["per_type_energy_scale_shift"].state["type_names"]),
        cutoff=cutoff,
        harmonics=read_irreps(modules["spharm"].state["irreps_edge_sh"]),
        hidden=[read_irreps(layer.state["feature_irreps_hidden"]) for layer in layers.values()],
        neighbours=_neighbours([submodule(layer, "conv") for layer in layers.values()]),
        envelope_order=submodule(network, "bessel_encode.cutoff").state["p"],
        zbl_envelope_order=_zbl_envelope_order(modules),
    )


def _require_usual_sequence(names: list[str], layers: list[str]) -> None:
    """Refuse a network whose blocks are not those of nequip's builders, in their order."""
    edges = ["spharm", "edge_norm", "bessel_encode", "factor"]
    # The embedding does not depend on the edges. Earlier versions compute it after them.
    inputs = ["type_embed", *edges] if names[0] == "type_embed" else [*edges, "type_embed"]
    usual = [*inputs, *layers, "per_atom_energy_readout", "per_type_energy_scale_shift"]
    if "pair_potential" in names:
        usual.append("pair_potential")
    if names != [*usual, "total_energy_sum"]:
        raise UnsupportedError(f"the sequence of blocks {', '.join(names):.400}")


def _require_usual_activations(gate: Record) -> None:
    """Refuse a gate that does not apply SiLU to even scalars and tanh to odd ones."""
    for part in (submodule(gate, "act_scalars"), submodule(gate, "act_gates")):
        functions = children(submodule(part, "acts")).values()
        for (irrep, _), function in zip(irreps_entries(part.state["irreps_in"]), functions, strict=True):
            require_activation(function, "tanh" if irrep.odd else "silu")


def _neighbours(convolutions: list[Record]) -> float:
    """Return the average number of neighbours, from the factor on each layer's sums."""
    factors = []
    for convolution in convolutions:
        if "avg_num_neighbors_norm" in children(convolution):
            norm = submodule(convolution, "avg_num_neighbors_norm")
            factors += norm.state["_buffers"]["norm_const"].flatten().tolist()
        elif "scatter_norm_factor" in convolution.state:  # from nequip 0.8 to 0.15
            factors.append(convolution.state["scatter_norm_factor"] or 1.0)
        else:
            raise UnsupportedError("the layers of nequip 0.7", "Package its checkpoint with a later nequip")
    return one_average({place: factor**-2 for place, factor in enumerate(factors)})


def _zbl_envelope_order(modules: dict[str, Record]) -> float | None:
    """Return the order of the envelope of the model's ZBL term, or None if it has no such term.

    Before nequip 0.17, ZBL had no envelope of its own and used that of the radial basis.
    """
    if "pair_potential" not in modules:
        return None
    envelope = children(modules["pair_potential"]).get("cutoff") or submodule(modules["bessel_encode"], "cutoff")
    return envelope.state["p"]
