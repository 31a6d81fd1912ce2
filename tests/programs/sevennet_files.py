"""Tiny models as today's sevenn saves them, and its predictions with the published file that reference.json lacks."""

import shutil
import sys
from pathlib import Path

import sevenn
import torch
from sevenn._const import DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG
from sevenn.calculator import SevenNetCalculator
from sevenn.model_build import build_E3_equivariant_model
from sevenn.util import chemical_species_preprocess

from tests.programs.peer_files import CUTOFF, SYMBOLS, predictions, randomise, write_expected

MODELS = {
    "parity": {"num_convolution_layer": 4, "shift": [-1.0, -2.0, -3.5], "scale": [0.6, 1.0, 1.7]},
    "modal": {
        "irreps_manual": ["3x0e", "4x0e+3x1o+2x2e", "4x0e+3x1o+2x2e", "4x0e"],
        "lmax": 2,
        "use_modality": True,
        "_number_of_modalities": 2,
        "_modal_map": {"scan": 1, "pbe": 0},
        "use_modal_self_inter_outro": True,
        "use_modal_output_block": True,
        "use_modal_wise_shift": False,
        "use_modal_wise_scale": True,
        "shift": [-1.0, -2.0, -3.5],
        "scale": [[0.6, 1.0, 1.7], [1.1, 0.9, 2.0]],
    },
}


def in_float64(path, head):
    calculator = SevenNetCalculator(str(path), device="cpu", modal=head)

    def widen(_, inputs):
        for key, value in inputs[0].to_dict().items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                inputs[0][key] = value.double()

    calculator.model.double().register_forward_pre_hook(widen)
    calculator.model.onehot_to_feature_x.register_forward_pre_hook(widen)
    return predictions(calculator)


def main(folder):
    torch.manual_seed(0)
    common = {"version": sevenn.__version__, "cutoff": CUTOFF, "channel": 3, "conv_denominator": 2.0}
    common |= {"self_connection_type": "linear", "weight_nn_hidden_neurons": [5], "train_denominator": True}
    for name, changes in MODELS.items():
        config = DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | chemical_species_preprocess(SYMBOLS) | common | changes
        randomise(model := build_E3_equivariant_model(config))
        torch.save({"config": config, "model_state_dict": model.state_dict()}, folder / f"{name}.pth")
    published = Path(sevenn.__file__).parent / "pretrained_potentials"
    shutil.copy(published / "SevenNet_0__22May2024/checkpoint_sevennet_0.pth", folder / "22May2024.pth")
    heads = {"parity.pth": [None], "modal.pth": ["pbe", "scan"], "22May2024.pth": [None]}
    write_expected(
        folder, {name: {head or "default": in_float64(folder / name, head) for head in heads[name]} for name in heads}
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
