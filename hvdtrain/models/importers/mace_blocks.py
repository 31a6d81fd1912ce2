"""Which of mace-torch's blocks we have, and the settings that they amount to."""

import math
from typing import Any, NamedTuple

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


class _Interaction(NamedTuple):
    density: bool
    self_connection: bool


_INTERACTIONS = {
    "RealAgnosticInteractionBlock": _Interaction(density=False, self_connection=False),
    "RealAgnosticResidualInteractionBlock": _Interaction(density=False, self_connection=True),
    "RealAgnosticDensityInteractionBlock": _Interaction(density=True, self_connection=False),
    "RealAgnosticDensityResidualInteractionBlock": _Interaction(density=True, self_connection=True),
}
_NONLINEAR_INTERACTION = "RealAgnosticResidualNonLinearInteractionBlock"
_BLOCKS = {
    # mace-torch's
    *_INTERACTIONS,
    "MACE", "ScaleShiftMACE", "LinearNodeEmbeddingBlock", "AtomicEnergiesBlock", "ScaleShiftBlock", "ZBLBasis",
    "RadialEmbeddingBlock", "BesselBasis", "AgnesiTransform", "PolynomialCutoff", "reshape_irreps",
    "EquivariantProductBasisBlock", "SymmetricContraction", "Contraction",
    "LinearReadoutBlock", "NonLinearReadoutBlock",
    # e3nn's
    "SphericalHarmonics", "Linear", "TensorProduct", "FullyConnectedTensorProduct",
    "FullyConnectedNet", "_Layer", "Activation", "normalize2mom",
    # torch's
    "SiLU", "ModuleList", "ParameterList", "reduce_graph_module",
}  # fmt: skip
_FIXED: dict[str, dict[str, Any]] = {
    "RadialEmbeddingBlock": {"apply_cutoff": True},
    "SphericalHarmonics": {"normalize": True, "normalization": "component"},
    "_Layer": {"var_in": 1, "var_out": 1},
}


def check_blocks(module: Record) -> None:
    """Refuse a module with a block that we do not have, or with one that is set up in another way."""
    if any(block.name.startswith(("cuequivariance", "openequivariance")) for _, block in submodules(module)):
        raise UnsupportedError("cuEquivariance's or OpenEquivariance's blocks", "Convert it to e3nn's with mace-torch")
    if any(block.short_name == _NONLINEAR_INTERACTION for _, block in submodules(module)):
        raise UnsupportedError(f"the block {_NONLINEAR_INTERACTION}, which MACE-MH-1 has")
    require_known_blocks(module, _BLOCKS)
    require_settings(module.state, {"use_so3": False, "edge_irreps": None})
    for _, block in submodules(module):
        require_settings(attributes(block), _FIXED.get(block.short_name, {}))
        if block.short_name == "normalize2mom":
            require_activation(block, "silu")
        if block.short_name == "Activation" and not children(submodule(block, "acts")):
            raise UnsupportedError("a hidden layer without an activation in its readout")


def read_settings(module: Record, weights: Weights, heads: int) -> dict[str, Any]:
    """Return the settings of our MACE that has the module's shape."""
    interactions = [block.short_name for block in children(submodule(module, "interactions")).values()]
    first = _INTERACTIONS[interactions[0]]
    if any(_INTERACTIONS[name] != first._replace(self_connection=True) for name in interactions[1:]):
        raise UnsupportedError(f"the sequence of blocks {', '.join(interactions):.300}")
    hidden = read_irreps(submodule(module, "products.0.linear").state["irreps_out"])
    harmonics = list(read_irreps(submodule(module, "interactions.0.conv_tp").state["irreps_in2"]))
    if harmonics != [Irrep.of_harmonics(degree) for degree in range(len(harmonics))]:
        raise UnsupportedError(f"the harmonics {' + '.join(map(str, harmonics))}")
    products = submodules(submodule(module, "products"))
    orders = {block.state["correlation"] for _, block in products if block.short_name == "Contraction"}
    if len(orders) > 1:
        raise UnsupportedError("a correlation that differs between layers")
    cutoff = weights["r_max"]
    if weights["radial_embedding.cutoff_fn.r_max"] != cutoff:
        raise UnsupportedError("an envelope that does not end at the cutoff")
    basis, *radial_hidden, _ = submodule(module, "interactions.0.conv_tp_weights").state["hs"]
    frequencies = weights.take("radial_embedding.bessel_fn.bessel_weights", basis) * cutoff / math.pi
    *_, readout = children(submodule(module, "readouts")).values()
    is_linear = readout.short_name == "LinearReadoutBlock"
    settings = {
        "layers": whole_number("num_interactions", len(interactions), most=64),
        "l_max": max(hidden).degree,
        "features": hidden[SCALAR],
        "radial_hidden": radial_hidden,
        "radial_basis": basis,
        "radial_knots": None,
        "correlation": whole_number("correlation", orders.pop(), most=4),
        "max_ell": len(harmonics) - 1,
        "first_self_connection": first.self_connection,
        "density": first.density,
        "readout_hidden": 0 if is_linear else read_irreps(readout.state["hidden_irreps"])[SCALAR] // heads,
        "frequencies": frequencies.tolist(),
        "envelope_order": whole_number("num_cutoff_basis", weights["radial_embedding.cutoff_fn.p"].item(), most=48),
    }
    if "distance_transform" in children(submodule(module, "radial_embedding")):
        settings["agnesi"] = [weights[f"radial_embedding.distance_transform.{name}"].item() for name in "aqp"]
    return settings
