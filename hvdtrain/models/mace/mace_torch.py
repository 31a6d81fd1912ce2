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
from hvdtrain.kernels.layout import SILU_GAIN, Coupling, Degrees, LayerLayout, Path
from hvdtrain.models.mace.network import Mace, tensors_under
from hvdtrain.models.radial import BASIS_SCALE

Tensors = Mapping[str, Tensor]


class OtherBasisError(ValueError):
    """The module's constants are not those of a MACE that we can represent."""


def constants(network: Mace, state: Tensors) -> dict[str, Tensor]:
    """Return what `our_tensors` needs of the module's buffers.

    Those are the sign of each column of radial weights, and the matrices that take its product weights to ours.
    """
    tensors = {}
    for number, layer in enumerate(network.layout.layers):
        assert layer.contraction
        signs = [_sign(state, f"interactions.{number}.conv_tp.", path) for path in layer.paths]
        tensors[f"signs.{number}"] = torch.tensor(signs, dtype=torch.float64).repeat_interleave(layer.widths[0])
        for irrep in layer.outputs:
            couplings = [coupling for coupling in layer.contraction.couplings if coupling.degree == irrep.degree]
            for order in range(1, network.options.correlation + 1):
                ours = [coupling for coupling in couplings if len(coupling.steps) + 1 == order]
                theirs = state[f"{_contraction(number, irrep.degree)}.U_matrix_{order}"].double()
                tensors[f"reductions.{number}.{irrep}.{order}"] = _reduction(
                    ours, theirs, order, network.options.max_ell
                )
    return tensors


def our_tensors(network: Mace, theirs: Tensors, buffers: Tensors, neighbours: list[float]) -> dict[str, Tensor]:
    """Return our network's weights as a differentiable function of the module's.

    `buffers` are the result of `constants`, and each layer divides its messages by its entry of `neighbours`.
    """
    elements, features = network.shapes["embedding"]
    ours = {"embedding": theirs["node_embedding.linear.weight"].view(elements, features) * elements**-0.5}
    for number, layer in enumerate(network.layout.layers):
        weights = _interaction(network, layer, tensors_under(theirs, f"interactions.{number}."), neighbours[number])
        last = f"radial.{len(network.radial_sizes) - 1}"
        weights[last] = weights[last] * buffers[f"signs.{number}"].to(weights[last].dtype)
        weights |= _blocks("mix_product", theirs[f"products.{number}.linear.weight"], layer)
        weights["product"] = _product(network, number, theirs, buffers)
        readout = tensors_under(theirs, f"readouts.{number}.")
        if f"layers.{number}.hidden" in network.shapes:
            heads = network.heads
            weights["hidden"] = readout["linear_1.weight"].view(features, heads, -1).transpose(0, 1)
            of_each_head = readout["linear_2.weight"].view(heads, -1, heads).diagonal(dim1=0, dim2=2)
            weights["readout"] = of_each_head.T * heads**-0.5
        else:
            weights["readout"] = readout["linear.weight"].view(features, -1).T
        ours |= {f"layers.{number}.{name}": tensor for name, tensor in weights.items()}
    return ours


def _interaction(network: Mace, layer: LayerLayout, theirs: Tensors, neighbours: float) -> dict[str, Tensor]:
    """Return our weights for one of the module's interaction blocks."""
    elements, features = network.shapes["embedding"]
    weights = _blocks("mix_in", theirs["linear_up.weight"], layer) | _blocks("mix_out", theirs["linear.weight"], layer)
    # One matrix for each element, as (inputs, elements, outputs).
    stacks = theirs["skip_tp.weight"].view(-1, features, elements, features).transpose(1, 2) * elements**-0.5
    names = [name for name in layer.weight_shapes(1) if name.startswith(("select", "self_connection"))]
    weights |= dict(zip(names, stacks.unbind(), strict=False))

    basis_scale = math.sqrt(2 / network.cutoff) / network.cutoff / BASIS_SCALE
    for level, (size, scale) in enumerate(zip(network.radial_sizes, network.radial_scales, strict=True)):
        factor = (SILU_GAIN if level else basis_scale) / math.sqrt(size) / scale
        is_last = level == len(network.radial_sizes) - 1
        if is_last and not network.options.density:
            factor /= neighbours
        weights[f"radial.{level}"] = theirs[f"conv_tp_weights.layer{level}.weight"] * factor
    if network.options.density:
        weights["density"] = theirs["density_fn.layer0.weight"] * basis_scale
    return weights


def _product(network: Mace, number: int, theirs: Tensors, buffers: Tensors) -> Tensor:
    """Return a layer's product weights for our couplings, which are ordered by output and then by order."""
    layer = network.layout.layers[number]
    highest = network.options.correlation
    parts = []
    for irrep in layer.outputs:
        for order in range(1, highest + 1):
            reduction = buffers[f"reductions.{number}.{irrep}.{order}"]
            if len(reduction):
                weights = theirs[product_weights(number, irrep.degree, order, highest)]
                parts.append(reduction.to(weights.dtype) @ weights)
    return torch.cat(parts, dim=1) / network.product_scale(layer)


def product_weights(layer: int, degree: int, order: int, highest: int) -> str:
    """Return the module's name for the weights of the products of `order` features."""
    return _contraction(layer, degree) + (".weights_max" if order == highest else f".weights.{highest - 1 - order}")


def _contraction(layer: int, degree: int) -> str:
    return f"products.{layer}.symmetric_contractions.contractions.{degree}"


def _blocks(role: str, flat: Tensor, layer: LayerLayout) -> dict[str, Tensor]:
    """Return the matrices in a linear map's flat weights.

    Blocks for irreps that cannot reach the energy come last, and are left out.
    """
    shapes = {name: shape for name, shape in layer.weight_shapes(1).items() if name.startswith(f"{role}.")}
    sizes = list(map(math.prod, shapes.values()))
    blocks = flat.split([*sizes, len(flat) - sum(sizes)])
    return {name: block.view(shape) for (name, shape), block in zip(shapes.items(), blocks, strict=False)}


def _sign(state: Tensors, prefix: str, path: Path) -> float:
    """Return the sign between the module's messages along a path and ours.

    Their vectors point the other way, and their coefficients' signs depend on the version of e3nn.
    """
    direction = (-1) ** path.harmonic
    if 0 in path.degrees:  # e3nn stores no coefficients for those, which are the same everywhere
        return direction
    ending = "_w3j_" + "_".join(map(str, path.degrees))
    stored = [tensor for name, tensor in tensors_under(state, prefix).items() if name.endswith(ending)]
    agreement = 0.0
    if stored:
        overlap = (stored[0].double().numpy() * clebsch_gordan(path.degrees)).sum()
        agreement = float(overlap) / math.sqrt(path.target.components)
    if abs(abs(agreement) - 1) > 1e-5:
        raise OtherBasisError(f"its Clebsch–Gordan coefficients for the degrees {path.degrees} are missing or unknown")
    return round(agreement) * direction


def _reduction(couplings: list[Coupling], theirs: Tensor, order: int, l_max: int) -> Tensor:
    """Return the matrix that writes each of the module's products as a sum of ours, fitted at random features."""
    size = (l_max + 1) ** 2
    samples = 4 * len(couplings) + 8
    features = torch.from_numpy(np.random.RandomState(0).normal(size=(size, samples)))
    values = torch.einsum("m...ik,is->m...ks", theirs.view(-1, *[size] * order, theirs.shape[-1]), features)
    for _ in range(order - 1):
        values = torch.einsum("m...iks,is->m...ks", values, features)
    expected = values.transpose(1, 2).flatten(0, 1).numpy()
    coefficients: dict[Degrees, Tensor] = {}
    for coupling in couplings:
        coefficients |= {step: torch.from_numpy(clebsch_gordan(step)) for step in coupling.steps}
    by_degree = features[None].split([2 * degree + 1 for degree in range(l_max + 1)], dim=1)
    ours = couple(couplings, coefficients, by_degree)
    basis = np.array([product.numpy().ravel() for product in ours]).reshape(len(ours), len(expected)).T
    reduction = np.linalg.lstsq(basis, expected, rcond=None)[0]
    if np.abs(basis @ reduction - expected).max(initial=0) > 1e-5 * max(np.abs(expected).max(initial=0), 1):
        raise OtherBasisError(f"its products of {order} features are not symmetric under rotation in e3nn's basis")
    return torch.from_numpy(reduction)
