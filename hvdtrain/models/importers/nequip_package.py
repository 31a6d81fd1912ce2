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
from hvdtrain.models.importers.nequip import NEWEST_VERSION, Shape, gated_model, one_average
from hvdtrain.models.importers.refusals import UnsupportedError, checked_version, require_settings, shown
from hvdtrain.models.importers.torch_files import Archive
from hvdtrain.models.importers.unpickling import Record
from hvdtrain.models.importers.weights import irreps_entries, read_irreps
from hvdtrain.models.saving import SavedModel

_MODEL, _METADATA = "model/eager_model.pkl", "model/package_metadata.txt"
_BLOCKS = {
    *("GraphModel", "ForceStressOutput", "SequentialGraphNetwork", "NodeTypeEmbed", "SphericalHarmonicEdgeAttrs"),
    *("EdgeLengthNormalizer", "BesselEdgeLengthEncoding", "PolynomialCutoff", "ApplyFactor", "ConvNetLayer"),
    *("InteractionBlock", "AvgNumNeighborsNorm", "TensorProductScatter", "NoOpGhostExchangeModule", "ScalarMLP"),
    *("ScalarMLPFunction", "ScalarLinearLayer", "PerTypeScaleShift", "ZBL", "_ZBL", "AtomwiseReduce"),
    *("SphericalHarmonics", "Linear", "TensorProduct", "FullyConnectedTensorProduct", "ElementwiseTensorProduct"),
    *("Gate", "_Sortcut", "Extract", "Activation", "normalize2mom"),
    *("Embedding", "Sequential", "SiLU", "ModuleList", "ModuleDict"),
}
_FIXED: dict[str, dict[str, Any]] = {
    "ConvNetLayer": {"resnet": False},
    "NodeTypeEmbed": {"do_categorical_graph_field_embed": False},
    "SphericalHarmonics": {"normalize": True, "normalization": "component"},
    "AtomwiseReduce": {"reduce": "sum"},
}


def is_nequip_package(archive: Archive) -> bool:
    return _MODEL in archive and _METADATA in archive


def read_nequip_package(archive: Archive) -> tuple[SavedModel, str]:
    versions = archive.read(_METADATA).decode().partition("\nversions:")[2]
    version = re.findall(r"^ +nequip: '?([\w.+]+)", versions, re.MULTILINE)[0]
    checked_version("nequip", version, NEWEST_VERSION)
    models = children(archive.load(_MODEL))
    if len(models) != 1:
        raise UnsupportedError(f"several models in one package ({shown(list(models))})")
    (model,) = models.values()
    require_known_blocks(model, _BLOCKS)
    for _, own in submodules(model):
        require_settings(attributes(own), _FIXED.get(own.kind, {}))
    network = submodule(model, "model.func")
    tensors = module_tensors(network, "tp_scatter.tp")
    factors = [value for name, own in tensors.items() if name.endswith(".norm_const") for value in own.flatten()]
    if not factors:
        raise UnsupportedError(f"the layers of nequip {version}", "Import its checkpoint instead")
    neighbours = one_average({place: factor.item() ** -2 for place, factor in enumerate(factors)})
    return convert(gated_model(_shape(network, neighbours), tensors)), version


def _shape(network: Record, neighbours: float) -> Shape:
    modules = children(network)
    layers = {name: own for name, own in modules.items() if own.kind == "ConvNetLayer"}
    usual = ["type_embed", "spharm", "edge_norm", "bessel_encode", "factor", *layers, "per_atom_energy_readout"]
    usual += ["per_type_energy_scale_shift", *["pair_potential"] * ("pair_potential" in modules), "total_energy_sum"]
    if list(modules) != usual:
        raise UnsupportedError(f"the sequence of blocks {', '.join(modules):.400}")
    cutoff = modules["edge_norm"].state["r_max"]
    if not math.isclose(modules["factor"].state["factor"], 2 * math.pi / cutoff**2):
        raise UnsupportedError("another factor on the radial basis than 2π / r_max²")
    for layer in layers.values():
        gate = submodule(layer, "equivariant_nonlin")
        for part in (submodule(gate, "act_scalars"), submodule(gate, "act_gates")):
            functions = children(submodule(part, "acts")).values()
            for (irrep, _), function in zip(irreps_entries(part.state["irreps_in"]), functions, strict=True):
                require_activation(function, "tanh" if irrep.odd else "silu")
    return Shape(
        list(modules["per_type_energy_scale_shift"].state["type_names"]),
        cutoff,
        read_irreps(modules["spharm"].state["irreps_edge_sh"]),
        [read_irreps(layer.state["feature_irreps_hidden"]) for layer in layers.values()],
        neighbours,
        submodule(network, "bessel_encode.cutoff").state["p"],
        submodule(network, "pair_potential.cutoff").state["p"] if "pair_potential" in modules else None,
    )
