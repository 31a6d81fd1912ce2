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
    """One layer of another package's network, with irreps and paths in the file's order.

    Matrices are (inputs, outputs), and already have every factor that the package applies on use.
    """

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
        """The channels of each irrep that the convolution gives, in e3nn's order."""
        widths = dict.fromkeys(sorted({path.target for path in self.paths}, key=e3nn_order), 0)
        for path in self.paths:
            widths[path.target] += self.sources[path.source]
        return widths

    @property
    def before_gate(self) -> Irreps:
        """The channels of each irrep that enter the gate. The even scalars include the gates themselves."""
        widths = {irrep: self.outputs[irrep] for irrep in sorted(self.outputs, key=e3nn_order)}
        if SCALAR in widths:
            widths[SCALAR] += sum(width for irrep, width in self.outputs.items() if irrep.degree)
        return widths

    @property
    def radial_hidden(self) -> list[int]:
        return [matrix.shape[1] for matrix in self.radial[:-1]]


@dataclass
class GatedModel:
    """Another package's whole model, in the form that `convert` turns into our NequIP."""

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
    """Return the model as our NequIP, which gives the same results."""
    shape = (len(model.heads), len(model.elements))
    settings = _settings(model)
    scales = model.scales.expand(shape)
    scale = scales.abs().mean(1)
    scale = scale.where(scale > 0, 1.0)
    tensors = network_tensors(model, _plan(settings))
    if (scales != scales.abs()[:, :1]).any() or not scales.all():
        settings["element_scales"] = True
        tensors["element_scales"] = scales / scale[:, None]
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
    if model.zbl_charges is not None:
        others["repulsion.charges"] = model.zbl_charges
    return assemble(recipe, tensors, others)


def network_tensors(model: GatedModel, layout: Layout) -> dict[str, Tensor]:
    """Return our network's parameters. Weights that cannot reach the energy are left behind."""
    tensors = {
        "embedding": pad(model.embedding, (0, layout.layers[0].source_widths[0] - model.embedding.shape[1])),
        "readout": _unscaled(model.readout).expand(-1, len(model.heads)),
    }
    for number, (theirs, ours) in enumerate(zip(model.layers, layout.layers, strict=True)):
        same_paths = {path for path in theirs.paths if path.target in ours.targets} == set(ours.paths)
        if not same_paths or any(theirs.outputs.get(irrep) != ours.width(irrep) for irrep in ours.targets):
            raise UnsupportedError(f"irreps in layer {number} that differ from the other layers' or the harmonics'")
        weights = _mixes(theirs, ours) | _radial(theirs, ours, model)
        tensors |= {f"layers.{number}.{name}": tensor for name, tensor in weights.items()}
    return tensors


def _settings(model: GatedModel) -> dict[str, Any]:
    """Return the settings of the NequIP that has the model's shape."""
    first = model.layers[0]
    if any(layer.radial_hidden != first.radial_hidden for layer in model.layers):
        raise UnsupportedError("radial networks whose sizes differ between layers")
    irreps: Irreps = {}
    for layer in model.layers:
        irreps |= layer.outputs
    widths = {irrep.degree: width for irrep, width in irreps.items()}
    if sorted(widths) != list(range(len(widths))):
        raise UnsupportedError(f"features of only the degrees {sorted(widths)}")
    features = [widths[degree] for degree in sorted(widths)]
    shape = {
        "layers": len(model.layers),
        "l_max": len(features) - 1,
        "features": features,
        "parity": model.mirrors and any(irrep != Irrep.of_harmonics(irrep.degree) for irrep in irreps),
        "radial_hidden": first.radial_hidden,
        "radial_basis": len(first.radial[0]),
        "radial_knots": None,
        "self_connections": None,
        "products": 1,
        "first_l_max": None,
        "radial_decay": False,
        "average_neighbours": model.neighbours,
    }
    return shape | _options_of_layers(model, features) | model.options


def _options_of_layers(model: GatedModel, features: list[int]) -> dict[str, Any]:
    """Return the options that the layers show, as far as they differ from our defaults."""
    first, last = model.layers[0], model.layers[-1]
    options: dict[str, Any] = {}
    if not model.mirrors:
        paths: set[Degrees] = set()
        for layer in model.layers:
            paths.update(path.degrees for path in layer.paths)
        options["paths"] = [list(degrees) for degrees in sorted(paths) if max(degrees) < len(features)]
    if model.embedding.shape[1] != features[0]:
        options["embedding_width"] = model.embedding.shape[1]
    if last.by_element:
        options["self_connection"] = "separate"
    elif last.skip:
        options["self_connection"] = "shared"
    if first.skip or first.self_connection or first.by_element:
        options["first_self_connection"] = True
    if first.norm:
        options["norm"] = True
    if first.biases:
        options["head_biases"] = True
    return options


def _plan(settings: dict[str, Any]) -> Layout:
    keys = ("paths", "embedding_width", "self_connection", "first_self_connection")
    options = {key: settings[key] for key in keys if key in settings}
    return Layout.plan(settings["layers"], settings["features"], settings["parity"], None, **options)


def _mixes(theirs: GatedLayer, ours: LayerLayout) -> dict[str, Tensor]:
    """Return all of our layer's weights but the radial ones."""

    def columns(matrix: Tensor, target: Irrep) -> Tensor:
        """Put the columns into our order. The even scalars are followed by the gates, in the order of their irreps."""
        if target != SCALAR:
            return matrix
        order = [SCALAR, *(irrep for irrep in theirs.outputs if irrep.degree)]
        blocks = dict(zip(order, matrix.split([theirs.outputs[irrep] for irrep in order], -1), strict=True))
        return torch.cat([blocks[irrep] for irrep in (SCALAR, *ours.gated)], -1)

    weights = {}
    for source in ours.sources:
        padding = ours.source_width(source) - theirs.sources[source]
        weights[f"mix_in.{source}"] = _unscaled(pad(theirs.mix_in[source], (0, padding, 0, padding)))
        if source not in ours.connected:
            continue
        if theirs.skip:
            weights[f"skip.{source}"] = _unscaled(pad(columns(theirs.skip[source], source), (0, 0, 0, padding)))
        elif theirs.by_element:
            stack = columns(theirs.by_element[source], source)
            weights[f"self_connection.{source}"] = stack * math.sqrt(stack.shape[1])
        else:
            stack = columns(theirs.self_connection[source], source).transpose(0, 1)
            weights[f"self_connection.{source}"] = stack * math.sqrt(stack.shape[0] * stack.shape[1])
    for target in ours.targets:
        arriving = [path for path in theirs.paths if path.target == target]
        blocks = _by_path(theirs.mix_out[target].T, arriving, theirs, ours)
        rows = torch.cat([blocks[path] for path in ours.paths_to(target)], 1).T
        weights[f"mix_out.{target}"] = _unscaled(columns(rows, target))
    if theirs.norm:
        weights["norm"] = torch.cat([columns(theirs.norm[target], target) for target in ours.targets])
    if theirs.biases:
        weights |= {"biases.in": theirs.biases["in"], "biases.out": columns(theirs.biases["out"], SCALAR)}
    return weights


def _radial(theirs: GatedLayer, ours: LayerLayout, model: GatedModel) -> dict[str, Tensor]:
    """Return our layer's radial weights.

    The coefficients' signs go here, so that models of one shape share their compiled kernels.
    """
    blocks = _by_path(theirs.radial[-1], theirs.paths, theirs, ours)
    last = torch.cat([blocks[path] * theirs.sign(path.degrees) for path in ours.paths], 1)
    matrices = [*theirs.radial[:-1], last]
    matrices[0] = matrices[0] * (2 / model.cutoff**2 / radial.BASIS_SCALE)
    scales = radial.scales([len(matrix) for matrix in matrices], math.sqrt(model.neighbours))
    return {f"radial.{level}": matrix / scales[level] for level, matrix in enumerate(matrices)}


def _by_path(matrix: Tensor, paths: Sequence[Path], theirs: GatedLayer, ours: LayerLayout) -> dict[Path, Tensor]:
    """Return the block of columns for each path that we have, filled up with zeros to our width."""
    blocks = matrix.split([theirs.sources[path.source] for path in paths], 1)
    padded = {}
    for path, block in zip(paths, blocks, strict=True):
        if path in ours.paths:
            padded[path] = pad(block, (0, ours.source_width(path.source) - block.shape[1]))
    return padded


def _unscaled(matrix: Tensor) -> Tensor:
    """Return a matrix times the root of its number of inputs, by which our layers divide on use."""
    return matrix * math.sqrt(len(matrix))
