"""Models and batches for the nequip package, and the conversion of its weights to hvdtrain's."""

from collections.abc import Sequence
from typing import Any

import torch
from ase import Atoms
from e3nn import o3
from nequip.data import AtomicDataDict, from_ase
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.model import NequIPGNNModel
from nequip.utils.global_state import set_global_state
from torch import Tensor, nn

from hvdtrain.kernels.layout import SCALAR, Irrep, LayerLayout, Path
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.radial import BASIS_SCALE


def build_peer(elements: list[str], cutoff: float, compiled: bool = False, **settings: Any) -> nn.Module:
    """nequip's model for the arguments of hvdtrain's `NequIP`. It has one width for all hidden layers."""
    hidden = settings["radial_hidden"]
    if len(set(hidden)) > 1:
        raise ValueError(f"nequip cannot build a radial network with the widths {hidden}.")
    default_dtype = torch.get_default_dtype()
    set_global_state()
    try:
        return NequIPGNNModel(
            seed=0,
            compile_mode="compile" if compiled else "eager",
            model_dtype=str(settings["dtype"]).removeprefix("torch."),
            type_names=elements,
            r_max=cutoff,
            num_layers=settings["layers"],
            l_max=settings["l_max"],
            parity=settings["parity"],
            num_features=settings["features"],
            radial_mlp_depth=len(hidden),
            radial_mlp_width=hidden[0] if hidden else 1,
            num_bessels=settings.get("radial_basis", 8),
            avg_num_neighbors=settings["average_neighbours"],
            per_type_energy_scales=1.0,
            per_type_energy_shifts=0.0,
        )
    finally:
        torch.set_default_dtype(default_dtype)  # nequip changes it for the whole process


def peer_batch(frames: Sequence[Atoms], elements: list[str], cutoff: float) -> dict[str, Tensor]:
    """The frames as nequip's own data pipeline presents them."""
    to_types = ChemicalSpeciesToAtomTypeMapper(elements, {element: element for element in elements})
    add_edges = NeighborListTransform(r_max=cutoff)
    bare = [Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc) for frame in frames]
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return AtomicDataDict.batched_from_list([add_edges(to_types(from_ase(frame))) for frame in bare])
    finally:
        torch.set_default_dtype(default_dtype)


def copy_weights(peer: nn.Module, network: NequIP) -> None:
    """Make `network` the same function as `peer`. Weights that cannot reach the energy are left behind."""
    if network.layout.knots or network.mixture is not None:
        raise ValueError("Only a network without radial_knots and self_connections has nequip's form.")
    modules = peer.get_submodule("model.func")
    state = {
        "embedding": modules.get_parameter("type_embed.embed_module.weight"),
        "readout": modules.get_parameter("per_atom_energy_readout.mlp_module.mlp.0.weight"),
    }
    for degrees in network.layout.degrees:
        coefficients = o3.wigner_3j(*degrees, dtype=torch.float64) * (2 * degrees[2] + 1) ** 0.5
        state["coefficients." + "_".join(map(str, degrees))] = coefficients
    for n, layout in enumerate(network.layout.layers):
        layer = _layer_weights(modules.get_submodule(f"layer{n}_convnet"), layout, layout.widths[0])
        state |= {f"layers.{n}.{name}": weight for name, weight in layer.items()}
        state[f"layers.{n}.radial.0"] = layer["radial.0"] * (2 / network.cutoff**2 / BASIS_SCALE)
    network.load_state_dict(state)


def _layer_weights(layer: Any, layout: LayerLayout, channels: int) -> dict[str, Tensor]:
    block, product = layer.conv, layer.conv.tp_scatter.tp
    sources, targets = _irreps(product.irreps_in1), _irreps(product.irreps_out)
    paths = [Path(sources[step.i_in1], step.i_in2, targets[step.i_out]) for step in product.instructions]
    message_order = [path for _, path in sorted(zip((s.i_out for s in product.instructions), paths, strict=True))]
    gated = _irreps(layer.equivariant_nonlin.irreps_gated)

    def pick(weight: Tensor, axis: int, theirs: Sequence[object], ours: Sequence[object]) -> Tensor:
        blocks = dict(zip(theirs, weight.split(channels, axis), strict=True))
        return torch.cat([blocks[key] for key in ours], axis)

    def outputs(weight: Tensor, target: Irrep) -> Tensor:
        return pick(weight, -1, [SCALAR, *gated], [SCALAR, *layout.gated]) if target == SCALAR else weight

    *hidden, last = block.edge_mlp.parameters()
    radial = [*hidden, pick(last, 1, paths, layout.paths)]
    weights = {f"radial.{n}": matrix for n, matrix in enumerate(radial)}
    mix_in, mix_out = _by_output(block.linear_1), _by_output(block.linear_2)
    self_connection = {} if block.sc is None else _by_output(block.sc)
    weights |= {f"mix_in.{source}": mix_in[source] for source in layout.sources}
    for target in layout.targets:
        arriving = [path for path in message_order if path.target == target]
        matrix = pick(mix_out[target], 0, arriving, layout.paths_to(target))
        weights[f"mix_out.{target}"] = outputs(matrix, target)
        if target in self_connection:
            weights[f"self_connection.{target}"] = outputs(self_connection[target], target).transpose(0, 1)
    return weights


def _irreps(irreps: o3.Irreps) -> list[Irrep]:
    return [Irrep(irrep.l, odd=irrep.p == -1) for _, irrep in irreps]


def _by_output(module: Any) -> dict[Irrep, Tensor]:
    outputs = _irreps(module.irreps_out)
    views = zip(module.instructions, module.weight_views(), strict=True)
    return {outputs[step.i_out]: weight for step, weight in views}
