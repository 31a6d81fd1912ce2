"""From the weights of mace-torch's module to ours.

Its linear maps are flat vectors, and its contraction has weights for products that depend on each other.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hvdtrain.kernels.couplings import couple
from hvdtrain.kernels.harmonics import clebsch_gordan
from hvdtrain.kernels.layout import SILU_GAIN, Coupling, LayerLayout, Path
from hvdtrain.models.mace.network import Mace
from hvdtrain.models.radial import BASIS_SCALE

Tensors = Mapping[str, Tensor]


class OtherBasisError(ValueError):
    """The module's constants are not those of a MACE that we can represent."""


def constants(network: Mace, state: Tensors) -> dict[str, Tensor]:
    """What `our_tensors` needs of the module's buffers: the sign of each column of radial weights, and the matrices
    that take its product weights to ours."""
    found = {}
    for number, layer in enumerate(network.layout.layers):
        assert layer.contraction
        signs = [_sign(state, f"interactions.{number}.conv_tp.", path) for path in layer.paths]
        found[f"signs.{number}"] = torch.tensor(signs, dtype=torch.float64).repeat_interleave(layer.widths[0])
        for irrep in layer.outputs:
            for order in range(1, network.options.correlation + 1):
                ours = [c for c in layer.contraction.couplings if (c.degree, len(c.steps) + 1) == (irrep.degree, order)]
                theirs = state[f"{_contraction(number, irrep.degree)}.U_matrix_{order}"].double()
                found[f"reductions.{number}.{irrep}.{order}"] = _reduction(ours, theirs, order, network.options.max_ell)
    return found


def our_tensors(network: Mace, theirs: Tensors, known: Tensors, neighbours: list[float]) -> dict[str, Tensor]:
    """Differentiable. `known` are the `constants`, and each layer divides its messages by one of `neighbours`."""
    elements, features = network.shapes["embedding"]
    ours = {"embedding": theirs["node_embedding.linear.weight"].view(elements, features) * elements**-0.5}
    for number, layer in enumerate(network.layout.layers):
        own = _interaction(network, layer, _under(theirs, f"interactions.{number}."), neighbours[number])
        last = f"radial.{len(network.radial_sizes) - 1}"
        own[last] = own[last] * known[f"signs.{number}"].to(own[last].dtype)
        own |= _blocks("mix_product", theirs[f"products.{number}.linear.weight"], layer)
        own["product"] = _product(network, number, theirs, known)
        readout = _under(theirs, f"readouts.{number}.")
        if f"layers.{number}.hidden" in network.shapes:
            heads = network.heads
            own["hidden"] = readout["linear_1.weight"].view(features, heads, -1).transpose(0, 1)
            own["readout"] = readout["linear_2.weight"].view(heads, -1, heads).diagonal(dim1=0, dim2=2).T * heads**-0.5
        else:
            own["readout"] = readout["linear.weight"].view(features, -1).T
        ours |= {f"layers.{number}.{name}": tensor for name, tensor in own.items()}
    return ours


def _interaction(network: Mace, layer: LayerLayout, theirs: Tensors, neighbours: float) -> dict[str, Tensor]:
    elements, features = network.shapes["embedding"]
    own = _blocks("mix_in", theirs["linear_up.weight"], layer) | _blocks("mix_out", theirs["linear.weight"], layer)
    # One matrix for each element, as (inputs, elements, outputs).
    stacks = theirs["skip_tp.weight"].view(-1, features, elements, features).transpose(1, 2) * elements**-0.5
    names = [name for name in layer.weight_shapes(1) if name.startswith(("select", "self_connection"))]
    own |= dict(zip(names, stacks.unbind(), strict=False))

    basis = math.sqrt(2 / network.cutoff) / network.cutoff / BASIS_SCALE
    for level, (size, scale) in enumerate(zip(network.radial_sizes, network.radial_scales, strict=True)):
        factor = (SILU_GAIN if level else basis) / math.sqrt(size) / scale
        is_last = level == len(network.radial_sizes) - 1
        factor /= neighbours if is_last and not network.options.density else 1
        own[f"radial.{level}"] = theirs[f"conv_tp_weights.layer{level}.weight"] * factor
    if network.options.density:
        own["density"] = theirs["density_fn.layer0.weight"] * basis
    return own


def _product(network: Mace, number: int, theirs: Tensors, known: Tensors) -> Tensor:
    """Our couplings are ordered by output and then by their number of factors."""
    layer, highest, parts = network.layout.layers[number], network.options.correlation, []
    for irrep in layer.outputs:
        for order in range(1, highest + 1):
            if len(reduction := known[f"reductions.{number}.{irrep}.{order}"]):
                weights = theirs[product_weights(number, irrep.degree, order, highest)]
                parts.append(reduction.to(weights.dtype) @ weights)
    return torch.cat(parts, dim=1) / network.product_scale(layer)


def product_weights(layer: int, degree: int, order: int, highest: int) -> str:
    return _contraction(layer, degree) + (".weights_max" if order == highest else f".weights.{highest - 1 - order}")


def _contraction(layer: int, degree: int) -> str:
    return f"products.{layer}.symmetric_contractions.contractions.{degree}"


def _under(tensors: Tensors, prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _blocks(role: str, flat: Tensor, layer: LayerLayout) -> dict[str, Tensor]:
    """Blocks for irreps that cannot reach the energy come last, and are left."""
    shapes = {name: shape for name, shape in layer.weight_shapes(1).items() if name.startswith(f"{role}.")}
    sizes = list(map(math.prod, shapes.values()))
    blocks = flat.split([*sizes, len(flat) - sum(sizes)])
    return {name: block.view(shape) for (name, shape), block in zip(shapes.items(), blocks, strict=False)}


def _sign(state: Tensors, prefix: str, path: Path) -> float:
    """Their vectors point the other way, and their coefficients' signs depend on the version of e3nn."""
    agreement, ending = 1.0, "_w3j_" + "_".join(map(str, path.degrees))
    if 0 not in path.degrees:  # e3nn stores none for those, which are the same everywhere
        stored = [tensor for name, tensor in _under(state, prefix).items() if name.endswith(ending)]
        ours = clebsch_gordan(path.degrees)
        agreement = (
            float((stored[0].double().numpy() * ours).sum()) / math.sqrt(path.target.components) if stored else 0
        )
        if abs(abs(agreement) - 1) > 1e-5:
            raise OtherBasisError(
                f"its Clebsch–Gordan coefficients for the degrees {path.degrees} are missing or unknown"
            )
    return round(agreement) * (-1) ** path.harmonic


def _reduction(couplings: list[Coupling], theirs: Tensor, order: int, l_max: int) -> Tensor:
    """Each of their products as a sum of ours, fitted at random features."""
    size, samples = (l_max + 1) ** 2, 4 * len(couplings) + 8
    x = torch.from_numpy(np.random.RandomState(0).normal(size=(size, samples)))
    values = torch.einsum("m...ik,is->m...ks", theirs.view(-1, *[size] * order, theirs.shape[-1]), x)
    for _ in range(order - 1):
        values = torch.einsum("m...iks,is->m...ks", values, x)
    expected = values.transpose(1, 2).flatten(0, 1).numpy()
    coefficients = {step: torch.from_numpy(clebsch_gordan(step)) for own in couplings for step in own.steps}
    ours = couple(couplings, coefficients, x[None].split([2 * n + 1 for n in range(l_max + 1)], dim=1))
    basis = np.array([own.numpy().ravel() for own in ours]).reshape(len(ours), len(expected)).T
    reduction = np.linalg.lstsq(basis, expected, rcond=None)[0]
    if np.abs(basis @ reduction - expected).max(initial=0) > 1e-5 * max(np.abs(expected).max(initial=0), 1):
        raise OtherBasisError(f"its products of {order} features are not symmetric under rotation in e3nn's basis")
    return torch.from_numpy(reduction)
