"""Which of mace-torch's blocks we have, and the settings that they amount to."""

import math
from typing import Any

from hvdtrain.kernels.layout import SCALAR, Irrep
from hvdtrain.models.importers.modules import (
    attributes,
    children,
    require_activation,
    require_known_blocks,
    submodule,
    submodules,
)
from hvdtrain.models.importers.refusals import UnsupportedError, require_settings, whole_number
from hvdtrain.models.importers.unpickling import Record
from hvdtrain.models.importers.weights import Weights, read_irreps

_INTERACTIONS = {  # whether each has a density, and whether it has a self-connection
    "RealAgnosticInteractionBlock": (False, False),
    "RealAgnosticResidualInteractionBlock": (False, True),
    "RealAgnosticDensityInteractionBlock": (True, False),
    "RealAgnosticDensityResidualInteractionBlock": (True, True),
}
_NONLINEAR_INTERACTION = "RealAgnosticResidualNonLinearInteractionBlock"
_BLOCKS = {
    *_INTERACTIONS,
    *("MACE", "ScaleShiftMACE", "LinearNodeEmbeddingBlock", "AtomicEnergiesBlock", "ScaleShiftBlock", "ZBLBasis"),
    *("RadialEmbeddingBlock", "BesselBasis", "AgnesiTransform", "PolynomialCutoff", "reshape_irreps"),
    *("EquivariantProductBasisBlock", "SymmetricContraction", "Contraction"),
    *("LinearReadoutBlock", "NonLinearReadoutBlock"),
    *("SphericalHarmonics", "Linear", "TensorProduct", "FullyConnectedTensorProduct"),
    *("FullyConnectedNet", "_Layer", "Activation", "normalize2mom", "SiLU"),
    *("ModuleList", "ParameterList", "reduce_graph_module"),
}
_FIXED: dict[str, dict[str, Any]] = {
    "RadialEmbeddingBlock": {"apply_cutoff": True},
    "SphericalHarmonics": {"normalize": True, "normalization": "component"},
    "_Layer": {"var_in": 1, "var_out": 1},
}


def check_blocks(module: Record) -> None:
    if any(own.name.startswith(("cuequivariance", "openequivariance")) for _, own in submodules(module)):
        raise UnsupportedError("cuEquivariance's or OpenEquivariance's blocks", "Convert it to e3nn's with mace-torch")
    if any(own.kind == _NONLINEAR_INTERACTION for _, own in submodules(module)):
        raise UnsupportedError(f"the block {_NONLINEAR_INTERACTION}, which MACE-MH-1 has")
    require_known_blocks(module, _BLOCKS)
    require_settings(module.state, {"use_so3": False, "edge_irreps": None})
    for _, own in submodules(module):
        require_settings(attributes(own), _FIXED.get(own.kind, {}))
        if own.kind == "normalize2mom":
            require_activation(own, "silu")
        if own.kind == "Activation" and not children(submodule(own, "acts")):
            raise UnsupportedError("a hidden layer without an activation in its readout")


def read_settings(module: Record, weights: Weights, heads: int) -> dict[str, Any]:
    kinds = [own.kind for own in children(submodule(module, "interactions")).values()]
    density, residual = _INTERACTIONS[kinds[0]]
    if any(_INTERACTIONS[kind] != (density, True) for kind in kinds[1:]):
        raise UnsupportedError(f"the sequence of blocks {', '.join(kinds):.300}")
    hidden = read_irreps(submodule(module, "products.0.linear").state["irreps_out"])
    harmonics = list(read_irreps(submodule(module, "interactions.0.conv_tp").state["irreps_in2"]))
    if harmonics != [Irrep.of_harmonics(degree) for degree in range(len(harmonics))]:
        raise UnsupportedError(f"the harmonics {' + '.join(map(str, harmonics))}")
    products = submodules(submodule(module, "products"))
    orders = {own.state["correlation"] for _, own in products if own.kind == "Contraction"}
    if len(orders) > 1:
        raise UnsupportedError("a correlation that differs between layers")
    if weights["radial_embedding.cutoff_fn.r_max"] != (cutoff := weights["r_max"]):
        raise UnsupportedError("an envelope that does not end at the cutoff")
    basis, *radial_hidden, _ = submodule(module, "interactions.0.conv_tp_weights").state["hs"]
    frequencies = weights.take("radial_embedding.bessel_fn.bessel_weights", basis) * cutoff / math.pi
    *_, readout = children(submodule(module, "readouts")).values()
    is_linear = readout.kind == "LinearReadoutBlock"
    settings = {
        "layers": whole_number("num_interactions", len(kinds), most=64),
        "l_max": max(hidden).degree,
        "features": hidden[SCALAR],
        "radial_hidden": radial_hidden,
        "radial_basis": basis,
        "radial_knots": None,
        "correlation": whole_number("correlation", orders.pop(), most=4),
        "max_ell": len(harmonics) - 1,
        "first_self_connection": residual,
        "density": density,
        "readout_hidden": 0 if is_linear else read_irreps(readout.state["hidden_irreps"])[SCALAR] // heads,
        "frequencies": frequencies.tolist(),
        "envelope_order": whole_number("num_cutoff_basis", weights["radial_embedding.cutoff_fn.p"].item(), most=48),
    }
    if "distance_transform" in children(submodule(module, "radial_embedding")):
        settings["agnesi"] = [weights[f"radial_embedding.distance_transform.{name}"].item() for name in "aqp"]
    return settings
