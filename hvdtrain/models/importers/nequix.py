"""Nequix's files (Koker et al., arXiv:2508.16067): a line of JSON, and then unnamed NumPy arrays."""

import io
import json
import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain.kernels.layout import SCALAR, Degrees, Irrep
from hvdtrain.models.importers.assembly import element_symbols
from hvdtrain.models.importers.gated import GatedLayer, GatedModel, convert
from hvdtrain.models.importers.refusals import UnreadableError, UnsupportedError, require_settings, shown, whole_number
from hvdtrain.models.importers.weights import Irreps, Weights, product_paths, read_irreps
from hvdtrain.models.saving import SavedModel

_GATE_GAIN = 1.6765620560798837  # e3nn-jax's estimate for SiLU
_OPPOSITE_SIGN = {(1, 1, 2), (1, 2, 3), (2, 1, 3), (2, 2, 2), (2, 3, 3), (3, 2, 3), (3, 3, 2)}  # in e3nn-jax
_LANES = 16  # the kernels use vector code only for widths that it divides


def is_nequix(content: bytes) -> bool:
    return content.startswith(b"{") and b'"hidden_irreps"' in content.partition(b"\n")[0]


def read_nequix(content: bytes) -> tuple[SavedModel, None]:
    """Return the model in a file, and None for the version, which Nequix does not store."""
    line, _, rest = content.partition(b"\n")
    config = json.loads(line)
    arrays = _Arrays(rest)
    require_settings({"index_weights": config["index_weights"]}, {"index_weights": False})
    l_max = whole_number("lmax", config["lmax"], most=3, least=0)
    hidden = read_irreps(config["hidden_irreps"])
    if list(hidden) != [Irrep.of_harmonics(degree) for degree in range(l_max + 1)]:
        raise UnsupportedError(f"hidden_irreps = {shown(config['hidden_irreps'])} with lmax = {l_max}")
    elements = element_symbols(sorted(config["atomic_numbers"]))
    energies = arrays.next(len(elements))
    count = whole_number("n_layers", config["n_layers"], most=64)
    last = {SCALAR: hidden[SCALAR]}
    irreps = [{SCALAR: len(elements)}] + [hidden] * (count - 1) + [last]
    layers = [_layer(config, arrays, sources, outputs) for sources, outputs in pairwise(irreps)]
    readout = arrays.matrices(last, {SCALAR: 1})[SCALAR]
    arrays.require_all_used()
    options = {
        "embedding_width": math.ceil(len(elements) / _LANES) * _LANES,
        "envelope_order": whole_number("radial_polynomial_p", config["radial_polynomial_p"], most=48),
        "gate_gain": _GATE_GAIN,
    }
    model = GatedModel(
        elements=elements,
        cutoff=float(config["cutoff"]),
        neighbours=float(config["avg_n_neighbors"]),
        embedding=torch.eye(len(elements), dtype=torch.float64),
        layers=layers,
        readout=readout,
        scales=torch.tensor(float(config["scale"]), dtype=torch.float64),
        shifts=energies + config["shift"],
        options=options,
    )
    return convert(model), None


class _Arrays(Weights):
    """The arrays of a file, which are told apart only by their order."""

    def __init__(self, content: bytes) -> None:
        stream = io.BytesIO(content)
        end = len(content.removesuffix(b"\n"))
        tensors: dict[str, Tensor] = {}
        while stream.tell() < end:
            values = _read_array(stream)
            if values.ndim:  # some versions also store settings, which the JSON has too
                tensors[f"number {len(tensors) + 1}"] = torch.from_numpy(values.astype(np.float64))
        super().__init__(tensors)
        self._names = iter(tensors)

    def next(self, *shape: int) -> Tensor:
        """Return the next array, which must have this shape."""
        name = next(self._names, None)
        if name is None:
            raise UnreadableError("it has fewer arrays than its settings need, so it may be cut short")
        return self.take(name, *shape)

    def matrices(self, inputs: Irreps, outputs: Irreps) -> dict[Irrep, Tensor]:
        """Return the next arrays as the matrices of an equivariant linear map, with its normalisation."""
        shared = [irrep for irrep in inputs if irrep in outputs]
        return {irrep: self.next(inputs[irrep], outputs[irrep]) / math.sqrt(inputs[irrep]) for irrep in shared}


def _read_array(stream: io.BytesIO) -> np.ndarray:
    """Read one .npy array. `np.load` would first allocate whatever size a damaged header claims."""
    try:
        np.lib.format.read_magic(stream)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
        if dtype.kind not in "fiub":
            raise UnreadableError("it holds an array that is not of numbers")
        values = np.frombuffer(stream.read(math.prod(shape) * dtype.itemsize), dtype)
        return values.reshape(shape, order="F" if by_column else "C")
    except ValueError:
        raise UnreadableError("its arrays are cut short or damaged") from None


def _layer(config: dict[str, Any], arrays: _Arrays, sources: Irreps, outputs: Irreps) -> GatedLayer:
    """Return the layer that the next arrays hold."""
    paths = sorted(product_paths(sources, config["lmax"], outputs), key=lambda path: path.target)
    layer = GatedLayer(sources, outputs, paths, _sign)
    hidden = [config["radial_mlp_size"]] * whole_number("radial_mlp_layers", config["radial_mlp_layers"], 64, least=0)
    sizes = [config["radial_basis_size"], *hidden, layer.radial_width]
    layer.radial = [arrays.next(*shape) for shape in pairwise(sizes)]
    layer.radial[-1] = layer.radial[-1] / math.sqrt(config["avg_n_neighbors"])
    layer.mix_in = arrays.matrices(sources, sources)
    layer.mix_out = arrays.matrices(layer.messages, layer.before_gate)
    layer.skip = arrays.matrices(sources, layer.before_gate)
    if config["layer_norm"]:
        layer.norm = {irrep: arrays.next(width) for irrep, width in layer.before_gate.items()}
    return layer


def _sign(degrees: Degrees) -> int:
    return -1 if degrees in _OPPOSITE_SIGN else 1
