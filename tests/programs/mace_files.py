"""Tiny MACE models with the blocks of the published ones, saved by mace-torch. Run it with that environment."""

import sys
from pathlib import Path
from unittest import mock

import mace  # noqa: F401  (first, since it lets e3nn 0.4.4 load its constants)
import numpy as np
import torch
from ase.data import atomic_numbers
from e3nn import o3, set_optimization_defaults
from mace import modules
from mace.calculators import MACECalculator
from mace.modules import blocks, radial

from tests.programs.peer_files import CUTOFF, SYMBOLS, predictions, randomise, write_expected

PLAIN, RESIDUAL = blocks.RealAgnosticInteractionBlock, blocks.RealAgnosticResidualInteractionBlock
SHORT_RANGE = {"pair_repulsion": True, "distance_transform": "Agnesi"}
sorted_paths = blocks.tp_out_irreps_with_instructions


def build(kind=modules.ScaleShiftMACE, hidden="4x0e+4x1o", heads=("Default",), **changes):
    random = np.random.RandomState(0)
    settings = {
        "r_max": CUTOFF,
        "num_bessel": 5,
        "num_polynomial_cutoff": 5,
        "max_ell": 2,
        "interaction_cls_first": PLAIN,
        "interaction_cls": RESIDUAL,
        "num_interactions": 2,
        "num_elements": len(SYMBOLS),
        "hidden_irreps": o3.Irreps(hidden),
        "MLP_irreps": o3.Irreps("3x0e"),
        "atomic_energies": random.normal(size=(len(heads), len(SYMBOLS))).squeeze(),
        "avg_num_neighbors": 2.5,
        "atomic_numbers": [atomic_numbers[symbol] for symbol in SYMBOLS],
        "correlation": 2,
        "gate": torch.nn.functional.silu,
        "radial_MLP": [6, 7],
        "heads": list(heads),
    }
    if kind is modules.ScaleShiftMACE:
        scale, shift = random.uniform(0.5, 2, size=(2, len(heads))).squeeze().tolist()
        settings |= {"atomic_inter_scale": scale, "atomic_inter_shift": shift}
    model = kind(**settings | changes)
    randomise(model)
    return model


def unsorted_paths(*irreps):
    """Early versions left the paths in the order of their sources."""
    between, instructions = sorted_paths(*irreps)
    return between, sorted(instructions)


def models():
    yield "off", build(max_ell=3, correlation=3)
    with mock.patch.object(blocks, "tp_out_irreps_with_instructions", unsorted_paths):
        model = build(interaction_cls_first=RESIDUAL)
    yield "mp-0", model.float()
    yield "mp-0b", build(heads=("pbe", "r2scan"), **SHORT_RANGE)
    density = {
        "interaction_cls_first": blocks.RealAgnosticDensityInteractionBlock,
        "interaction_cls": blocks.RealAgnosticDensityResidualInteractionBlock,
    }
    yield "mpa-0", build(hidden="4x0e+4x1o+4x2e", **density, **SHORT_RANGE)

    rare = {"use_agnostic_product": True, "use_last_readout_only": True, "pair_repulsion": True}
    model = build(modules.MACE, "4x0e", num_interactions=3, max_ell=1, **rare)
    model.interactions[1].avg_num_neighbors = model.interactions[1].avg_num_neighbors * 1.5
    for product in model.products:  # another basis of the products, as use_reduced_cg gives with cuEquivariance
        contraction = product.symmetric_contractions.contractions[0]
        contraction.U_matrix_2 = contraction.U_matrix_2 @ torch.randn(
            contraction.U_matrix_2.shape[-1], contraction.U_matrix_2.shape[-1]
        )
    yield "unscaled", model


def write_refused(folder):
    model = build(hidden="2x0e", max_ell=1, correlation=1)
    embedding, product = model.radial_embedding, model.products[0].symmetric_contractions.contractions[0]
    changes = {
        "gaussian": (embedding, "bessel_fn", radial.GaussianBasis(CUTOFF, 5)),
        "late-cutoff": (embedding, "apply_cutoff", False),
        "tanh": (model.readouts[1].non_linearity.acts[0], "f", torch.tanh),
        "extra": (model.products[1], "bias", torch.nn.Parameter(torch.ones(2))),
        "other-basis": (product, "U_matrix_1", torch.randn_like(product.U_matrix_1)),
    }
    for name, (module, attribute, value) in changes.items():
        before = getattr(module, attribute, None)
        setattr(module, attribute, value)
        torch.save(model, folder / f"{name}.model")
        setattr(module, attribute, before)
    torch.save(model.state_dict(), folder / "weights-only.model")
    nonlinear = dict.fromkeys(
        ["interaction_cls_first", "interaction_cls"], blocks.RealAgnosticResidualNonLinearInteractionBlock
    )
    torch.save(build(hidden="2x0e+2x1o", max_ell=1, correlation=1, **nonlinear), folder / "mh-1.model")


def main(folder):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    set_optimization_defaults(optimize_einsums=False)  # which takes most of the time
    expected = {}
    for name, model in models():
        torch.save(model, folder / f"{name}.model")
        expected[f"{name}.model"] = {
            head.lower(): predictions(MACECalculator(models=model, default_dtype="float64", head=head))
            for head in model.heads
        }
    write_expected(folder, expected)
    write_refused(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
