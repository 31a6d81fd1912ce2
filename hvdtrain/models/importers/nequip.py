"""The nequip package's network, from its tensors and what they do not tell."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hvdtrain.kernels.layout import SCALAR, Irrep
from hvdtrain.models.importers.gated import GatedLayer, GatedModel
from hvdtrain.models.importers.refusals import UnsupportedError, checked_degree, shown, whole_number
from hvdtrain.models.importers.weights import Irreps, Weights, product_paths
from hvdtrain.models.zbl import ZblForm

NEWEST_VERSION = (0, 19)


@dataclass
class Shape:
    """The settings of a nequip model that its tensors do not show."""

    type_names: list[str]
    cutoff: float
    harmonics: Irreps
    hidden: list[Irreps]  # by layer, with those that no path reaches yet
    neighbours: float
    envelope_order: float
    zbl_envelope_order: float | None

    @property
    def mirrors(self) -> bool:
        """Whether features have a parity. Before nequip 0.16, `parity: false` made all harmonics even."""
        return Irrep(1, odd=False) not in self.harmonics


def harmonics_up_to(l_max: int, mirrors: bool = True) -> Irreps:
    degrees = range(checked_degree(l_max) + 1)
    return {Irrep(degree, odd=mirrors and degree % 2 == 1): 1 for degree in degrees}


def require_our_units(config: str) -> None:
    """Refuse a model that is known to have other units than eV and Å.

    nequip keeps the units of its data and records none, but one of its data sets is in kcal/mol. `config` is any text
    that names the data module.
    """
    if "sGDML_CCSD_DataModule" in config:
        raise UnsupportedError("a model in kcal/mol, the unit of sGDML_CCSD_DataModule", "Train it on energies in eV")


def gated_model(shape: Shape, tensors: Mapping[str, Tensor]) -> GatedModel:
    """Return the model with this shape and these tensors, which have the names of the energy model's modules."""
    weights = Weights(tensors)
    l_max = len(shape.harmonics) - 1
    if list(shape.harmonics.items()) != list(harmonics_up_to(l_max, shape.mirrors).items()):
        raise UnsupportedError(f"irreps_edge_sh = {' + '.join(map(str, shape.harmonics))}")
    if ((weights["edge_norm._rmax_recip"] * shape.cutoff - 1).abs() > 1e-12).any():
        raise UnsupportedError("per_edge_type_cutoff")
    readout = _matrices(weights, "per_atom_energy_readout.mlp_module")
    if len(readout) != 1:
        raise UnsupportedError("hidden layers in the readout (readout_mlp_hidden_layers_depth)")
    name = "type_embed.embed_module.weight"
    embedding = weights.take(name, len(shape.type_names), weights[name].shape[1])

    layers: list[GatedLayer] = []
    for number, hidden in enumerate(shape.hidden):
        sources = layers[-1].outputs if layers else {SCALAR: embedding.shape[1]}
        layers.append(_layer(weights, f"layer{number}_convnet.conv", sources, hidden, shape, embedding.shape[1]))
    if not all(layer.self_connection for layer in layers[1:]):
        raise UnsupportedError("layers without a self-connection (convnet_sc = False)")

    options: dict[str, Any] = {"envelope_order": whole_number("polynomial_cutoff_p", shape.envelope_order, most=48)}
    options["frequencies"] = weights.take("bessel_encode.bessel_weights", len(layers[0].radial[0])).tolist()
    scales = weights["per_type_energy_scale_shift.scales"].flatten()
    shifts = weights["per_type_energy_scale_shift.shifts"].flatten()
    model = GatedModel(
        elements=shape.type_names,
        cutoff=shape.cutoff,
        neighbours=shape.neighbours,
        embedding=embedding,
        layers=layers,
        readout=readout[0],
        scales=scales if len(scales) else torch.ones(1, dtype=torch.float64),
        shifts=shifts if len(shifts) else torch.zeros(1, dtype=torch.float64),
        options=options,
        mirrors=shape.mirrors,
    )
    if shape.zbl_envelope_order is not None:
        if abs(2 * weights["pair_potential._qqr2exesquare"].item() - ZblForm().coulomb) > 1e-9:
            raise UnsupportedError("ZBL in other units than eV and Å")
        order = whole_number("ZBL's polynomial_cutoff_p", shape.zbl_envelope_order, most=48)
        model.zbl_form = {"envelope_order": order, "reach": "cutoff"}
        model.zbl_charges = weights.take("pair_potential.atomic_numbers", len(shape.type_names))
    weights.require_all_used()
    return model


def one_average(neighbours: Any) -> float:
    """Return the average number of neighbours, and refuse a model with different ones for its atom types."""
    if neighbours is None:  # before nequip 0.16, the sums could be left undivided
        return 1.0
    values = list(neighbours.values()) if isinstance(neighbours, dict) else [neighbours]
    if any(value != values[0] for value in values):
        raise UnsupportedError(f"avg_num_neighbors for each atom type ({shown(neighbours)})")
    return float(values[0])


def _layer(weights: Weights, name: str, sources: Irreps, hidden: Irreps, shape: Shape, embedded: int) -> GatedLayer:
    """Return the layer whose tensors start with `name`. `embedded` is the width of the elements' embedding."""
    paths = product_paths(sources, len(shape.harmonics) - 1, hidden, shape.mirrors)
    targets = {path.target for path in paths}
    reached = [irrep for irrep in hidden if irrep in targets]
    outputs = {irrep: hidden[irrep] for irrep in sorted(reached, key=lambda irrep: irrep.degree > 0)}
    layer = GatedLayer(sources, outputs, paths, partial(weights.sign, f"{name}.tp_scatter.tp"))
    layer.radial = _matrices(weights, f"{name}.edge_mlp")
    layer.radial[-1] *= _factor(weights, f"{name}.avg_num_neighbors_norm.norm_const", shape.neighbours**-0.5)
    layer.mix_in = weights.linear(f"{name}.linear_1.weight", sources, sources)
    layer.mix_out = weights.linear(f"{name}.linear_2.weight", layer.messages, layer.before_gate)
    if f"{name}.sc.weight" in weights:
        layer.self_connection = weights.linear(f"{name}.sc.weight", sources, layer.before_gate, embedded)
    return layer


def _matrices(weights: Weights, network: str) -> list[Tensor]:
    """Return the matrices of a scalar network, with their normalisation."""
    matrices: list[Tensor] = []
    while True:
        module = f"{network}.mlp.{2 * len(matrices)}"  # every second module is an activation
        if f"{module}.weight" not in weights:
            return matrices
        matrix = weights[f"{module}.weight"]
        squared_gain = 2 if matrices else 1
        matrices.append(matrix * _factor(weights, f"{module}.alpha", math.sqrt(squared_gain / len(matrix))))


def _factor(weights: Weights, name: str, usual: float) -> float:
    """Return a constant factor, which packages store, or its usual value for checkpoints, which do not."""
    return weights[name].flatten()[0].item() if name in weights else usual
