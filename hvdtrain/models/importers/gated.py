"""What SevenNet, Nequix and nequip share: gated layers whose weights differ from ours in order and by factors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hvdtrain.kernels.layout import SCALAR, Degrees, Irrep, LayerLayout, Layout, Path
from hvdtrain.models import radial
from hvdtrain.models.importers.assembly import assemble
from hvdtrain.models.importers.refusals import UnsupportedError
from hvdtrain.models.importers.weights import Irreps, e3nn_order
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.targets import DEFAULT_HEAD


@dataclass
class GatedLayer:
    """In the file's order. Matrices are (inputs, outputs), and already have every factor that is applied on use."""

    sources: Irreps
    outputs: Irreps
    paths: list[Path]  # as the radial network's columns are ordered
    sign: Callable[[Degrees], int]  # of the Clebsch–Gordan coefficients, against ours
    radial: list[Tensor] = field(default_factory=list)  # for the basis (2 / cutoff) sin(kr) / r, and plain SiLU
    mix_in: dict[Irrep, Tensor] = field(default_factory=dict)
    mix_out: dict[Irrep, Tensor] = field(default_factory=dict)
    skip: dict[Irrep, Tensor] = field(default_factory=dict)
    self_connection: dict[Irrep, Tensor] = field(default_factory=dict)  # (inputs, embedding, outputs)
    by_element: dict[Irrep, Tensor] = field(default_factory=dict)  # a self-connection as (elements, inputs, outputs)
    norm: dict[Irrep, Tensor] = field(default_factory=dict)
    biases: dict[str, Tensor] = field(default_factory=dict)  # "in" and "out", with a row for each head

    @property
    def radial_width(self) -> int:
        return sum(self.sources[path.source] for path in self.paths)

    @property
    def messages(self) -> Irreps:
        targets = sorted({path.target for path in self.paths}, key=e3nn_order)
        return {own: sum(self.sources[path.source] for path in self.paths if path.target == own) for own in targets}

    @property
    def before_gate(self) -> Irreps:
        gates = sum(width for irrep, width in self.outputs.items() if irrep.degree)
        return {own: self.outputs[own] + gates * (own == SCALAR) for own in sorted(self.outputs, key=e3nn_order)}


@dataclass
class GatedModel:
    elements: list[str]
    cutoff: float
    neighbours: float  # only decides the size of the stored weights, since `radial` has the file's divisor
    embedding: Tensor
    layers: list[GatedLayer]
    readout: Tensor  # (channels, 1)
    scales: Tensor  # these two are (heads, elements), or can be broadcast to that
    shifts: Tensor
    options: dict[str, Any]  # ours, as far as the layers do not tell them
    mirrors: bool = True  # whether features have a parity
    heads: list[str] = field(default_factory=lambda: [DEFAULT_HEAD])
    zbl_form: dict[str, Any] | None = None
    zbl_charges: Tensor | None = None


def convert(model: GatedModel) -> SavedModel:
    shape = (len(model.heads), len(model.elements))
    settings, scales = _settings(model), model.scales.expand(shape)
    scale = scales.abs().mean(1)
    scale = scale.where(scale > 0, 1.0)
    tensors = network_tensors(model, _plan(settings))
    if (scales != scales.abs()[:, :1]).any() or not scales.all():
        settings["element_scales"], tensors["element_scales"] = True, scales / scale[:, None]
    recipe = Recipe(
        "nequip",
        model.elements,
        model.cutoff,
        "float32",
        settings,
        zbl=model.zbl_form is not None,
        heads=model.heads,
        zbl_form=model.zbl_form or {},
    )
    others = {"scale": scale, "reference_energies": model.shifts.expand(shape)}
    others |= {} if model.zbl_charges is None else {"repulsion.charges": model.zbl_charges}
    return assemble(recipe, tensors, others)


def network_tensors(model: GatedModel, layout: Layout) -> dict[str, Tensor]:
    """Our network's parameters. Weights that cannot reach the energy are left behind."""
    tensors = {
        "embedding": pad(model.embedding, (0, layout.layers[0].source_widths[0] - model.embedding.shape[1])),
        "readout": _unscaled(model.readout).expand(-1, len(model.heads)),
    }
    for number, (theirs, ours) in enumerate(zip(model.layers, layout.layers, strict=True)):
        same_paths = {path for path in theirs.paths if path.target in ours.targets} == set(ours.paths)
        if not same_paths or any(theirs.outputs.get(irrep) != ours.width(irrep) for irrep in ours.targets):
            raise UnsupportedError(f"irreps in layer {number} that differ from the other layers' or the harmonics'")
        own = _mixes(theirs, ours) | _radial(theirs, ours, model)
        tensors |= {f"layers.{number}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _settings(model: GatedModel) -> dict[str, Any]:
    first, hidden = model.layers[0], [matrix.shape[1] for matrix in model.layers[0].radial[:-1]]
    if any([matrix.shape[1] for matrix in layer.radial[:-1]] != hidden for layer in model.layers):
        raise UnsupportedError("radial networks whose sizes differ between layers")
    irreps = {irrep: width for layer in model.layers for irrep, width in layer.outputs.items()}
    widths = {irrep.degree: width for irrep, width in irreps.items()}
    if sorted(widths) != list(range(len(widths))):
        raise UnsupportedError(f"features of only the degrees {sorted(widths)}")
    paths = sorted({path.degrees for layer in model.layers for path in layer.paths})
    derived = {
        "paths": not model.mirrors and [list(degrees) for degrees in paths if max(degrees) < len(widths)],
        "embedding_width": model.embedding.shape[1] != widths[0] and model.embedding.shape[1],
        "self_connection": _self_connection_option(model.layers[-1]),
        "first_self_connection": bool(first.skip or first.self_connection or first.by_element),
        "norm": bool(first.norm),
        "head_biases": bool(first.biases),
    }
    shape = {
        "layers": len(model.layers),
        "l_max": len(widths) - 1,
        "features": [widths[degree] for degree in sorted(widths)],
        "parity": model.mirrors and any(irrep != Irrep.of_harmonics(irrep.degree) for irrep in irreps),
        "radial_hidden": hidden,
        "radial_basis": len(first.radial[0]),
        "radial_knots": None,
        "self_connections": None,
        "average_neighbours": model.neighbours,
    }
    return shape | {name: value for name, value in derived.items() if value} | model.options


def _self_connection_option(layer: GatedLayer) -> str | None:
    """The value of the option `self_connection`, or None for its default."""
    if layer.by_element:
        return "separate"
    return "shared" if layer.skip else None


def _plan(settings: dict[str, Any]) -> Layout:
    keys = ("paths", "embedding_width", "self_connection", "first_self_connection")
    chosen = {key: settings[key] for key in keys if key in settings}
    return Layout.plan(settings["layers"], settings["features"], settings["parity"], None, **chosen)


def _mixes(theirs: GatedLayer, ours: LayerLayout) -> dict[str, Tensor]:
    def columns(matrix: Tensor, target: Irrep) -> Tensor:
        """The even scalars are followed by the gates, in the order of what they gate."""
        if target != SCALAR:
            return matrix
        order = [SCALAR, *(irrep for irrep in theirs.outputs if irrep.degree)]
        blocks = dict(zip(order, matrix.split([theirs.outputs[irrep] for irrep in order], -1), strict=True))
        return torch.cat([blocks[irrep] for irrep in (SCALAR, *ours.gated)], -1)

    own = {}
    for source in ours.sources:
        extra = ours.source_width(source) - theirs.sources[source]
        own[f"mix_in.{source}"] = _unscaled(pad(theirs.mix_in[source], (0, extra, 0, extra)))
        if source in ours.connected and theirs.skip:
            own[f"skip.{source}"] = _unscaled(pad(columns(theirs.skip[source], source), (0, 0, 0, extra)))
        elif source in ours.connected and theirs.by_element:
            stack = columns(theirs.by_element[source], source)
            own[f"self_connection.{source}"] = stack * math.sqrt(stack.shape[1])
        elif source in ours.connected:
            stack = columns(theirs.self_connection[source], source).transpose(0, 1)
            own[f"self_connection.{source}"] = stack * math.sqrt(stack.shape[0] * stack.shape[1])
    for target in ours.targets:
        arriving = [path for path in theirs.paths if path.target == target]
        blocks = _by_path(theirs.mix_out[target].T, arriving, theirs, ours)
        rows = torch.cat([blocks[path] for path in ours.paths_to(target)], 1).T
        own[f"mix_out.{target}"] = _unscaled(columns(rows, target))
    if theirs.norm:
        own["norm"] = torch.cat([columns(theirs.norm[target], target) for target in ours.targets])
    if theirs.biases:
        own |= {"biases.in": theirs.biases["in"], "biases.out": columns(theirs.biases["out"], SCALAR)}
    return own


def _radial(theirs: GatedLayer, ours: LayerLayout, model: GatedModel) -> dict[str, Tensor]:
    """The coefficients' signs go here, so that models of one shape share their compiled kernels."""
    blocks = _by_path(theirs.radial[-1], theirs.paths, theirs, ours)
    matrices = [*theirs.radial[:-1], torch.cat([blocks[path] * theirs.sign(path.degrees) for path in ours.paths], 1)]
    matrices[0] = matrices[0] * (2 / model.cutoff**2 / radial.BASIS_SCALE)
    scales = radial.scales([len(matrix) for matrix in matrices], math.sqrt(model.neighbours))
    return {f"radial.{level}": matrix / scales[level] for level, matrix in enumerate(matrices)}


def _by_path(matrix: Tensor, paths: Sequence[Path], theirs: GatedLayer, ours: LayerLayout) -> dict[Path, Tensor]:
    """The blocks of columns that we need, filled up with zeros to our width."""
    blocks = zip(paths, matrix.split([theirs.sources[path.source] for path in paths], 1), strict=True)
    return {p: pad(block, (0, ours.source_width(p.source) - block.shape[1])) for p, block in blocks if p in ours.paths}


def _unscaled(matrix: Tensor) -> Tensor:
    """We divide by the root of the inputs on use."""
    return matrix * math.sqrt(len(matrix))
