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

_MODEL, _METADATA, _CONFIG = "model/eager_model.pkl", "model/package_metadata.txt", "model/config.yaml"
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
    "AtomwiseReduce": {"reduce": "sum", "constant": 1.0},
    "ZBL": {"per_atom_energy_field": "atomic_energy"},
}


def is_nequip_package(archive: Archive) -> bool:
    return _MODEL in archive and _METADATA in archive


def read_nequip_package(archive: Archive) -> tuple[SavedModel, str]:
    versions = archive.read(_METADATA).decode().partition("\nversions:")[2]
    version = re.findall(r"^ +nequip: '?([\w.+]+)", versions, re.MULTILINE)[0]
    checked_version("nequip", version, NEWEST_VERSION)
    require_our_units(archive.read(_CONFIG).decode())
    models = children(archive.load(_MODEL))
    if len(models) != 1:
        raise UnsupportedError(f"several models in one package ({shown(list(models))})")
    (model,) = models.values()
    require_known_blocks(model, _BLOCKS)
    for _, own in submodules(model):
        require_settings(attributes(own), _FIXED.get(own.kind, {}))
    network = submodule(model, "model.func")
    tensors = module_tensors(network, "tp_scatter.tp")
    return convert(gated_model(_shape(network), tensors)), version


def _shape(network: Record) -> Shape:
    """Read from the blocks and never from the version, since a fine-tuned package keeps the code of its first one."""
    modules = children(network)
    layers = {name: own for name, own in modules.items() if own.kind == "ConvNetLayer"}
    edges = ["spharm", "edge_norm", "bessel_encode", "factor"]
    # The embedding does not depend on the edges. Earlier versions compute it after them.
    inputs = ["type_embed", *edges] if next(iter(modules)) == "type_embed" else [*edges, "type_embed"]
    usual = [*inputs, *layers, "per_atom_energy_readout"]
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
        _neighbours([submodule(layer, "conv") for layer in layers.values()]),
        submodule(network, "bessel_encode.cutoff").state["p"],
        _zbl_envelope_order(modules),
    )


def _neighbours(convolutions: list[Record]) -> float:
    """The average number of neighbours, from the factor on each layer's sums."""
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
    """Before nequip 0.17, ZBL had no envelope of its own and used that of the radial basis."""
    if "pair_potential" not in modules:
        return None
    envelope = children(modules["pair_potential"]).get("cutoff") or submodule(modules["bessel_encode"], "cutoff")
    return envelope.state["p"]
