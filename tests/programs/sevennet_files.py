"""Tiny models as the installed sevenn saves them. Each release writes the published models that came from it."""

import contextlib
import shutil
import sys
from pathlib import Path

import e3nn
import sevenn
import torch
import yaml
from sevenn._const import DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG
from sevenn.calculator import SevenNetCalculator
from sevenn.main import sevenn as command
from sevenn.model_build import build_E3_equivariant_model
from sevenn.util import chemical_species_preprocess

from tests.programs.peer_files import CUTOFF, SYMBOLS, predictions, randomise, write_expected, write_frame

COMMON = {
    "version": sevenn.__version__,
    "cutoff": CUTOFF,
    "channel": 3,
    "conv_denominator": 2.0,
    "weight_nn_hidden_neurons": [5],
    "train_denominator": True,
    "shift": [-1.0, -2.0, -3.5],
    "scale": [0.6, 1.0, 1.7],
}
MIRRORED = "4x0e+3x1o+2x2e+2x3o"
EVERY = "4x0e+3x1o+3x1e+2x2o+2x2e+2x3o+2x3e"


def with_heads(names):
    return {
        "use_modality": True,
        "_number_of_modalities": len(names),
        "_modal_map": {name: place for place, name in reversed(list(enumerate(names)))},
        "use_modal_self_inter_outro": True,
        "use_modal_output_block": True,
    }


def foundation(hidden, heads):
    """The settings that 7net-mf-ompa and 7net-omni share, with fewer channels."""
    species = chemical_species_preprocess([], universal=True)
    types = len(species["_type_map"])
    return (species | with_heads(heads)) | {
        "irreps_manual": ["4x0e", *hidden, "4x0e"],
        "num_convolution_layer": len(hidden) + 1,
        "lmax": 3,
        "cutoff_function": {"cutoff_function_name": "XPLOR", "cutoff_on": 2.8},
        "weight_nn_hidden_neurons": [5, 5],
        "self_connection_type": "nequip",
        "use_modal_self_inter_intro": True,
        "use_modal_wise_shift": True,
        "use_modal_wise_scale": False,
        "shift": torch.randn(len(heads), types).tolist(),
        "scale": (0.5 + torch.rand(types)).tolist(),
    }


def models():
    if sevenn.__version__.startswith("0.11."):
        return {"mf-ompa": foundation([MIRRORED, EVERY, f"4x0o+{EVERY}", MIRRORED], ["omat24", "mpa"])}
    if sevenn.__version__.startswith("0.12."):
        return {"omni": foundation([MIRRORED] * 3, ["omat24", "mpa", "omol25_low", "matpes_r2scan"])}
    modal = with_heads(["pbe", "scan"]) | {
        "irreps_manual": ["3x0e", "4x0e+3x1o+2x2e", "4x0e+3x1o+2x2e", "4x0e"],
        "lmax": 2,
        "self_connection_type": "linear",
        "use_modal_wise_shift": False,
        "use_modal_wise_scale": True,
        "scale": [[0.6, 1.0, 1.7], [1.1, 0.9, 2.0]],
    }
    return {
        "parity": {"num_convolution_layer": 4, "self_connection_type": "linear"},
        "modal": modal,
        "base": {"lmax": 2, "is_parity": False},  # the preset `base`
        "mixed": {"self_connection_type": ["linear", "nequip", "linear"], "shift": -1.5, "scale": 0.8},
    }


def train_with_defaults(folder):
    """A user's own model: SevenNet's command, with nothing said about the network."""
    settings = {
        "model": {"chemical_species": "auto", "cutoff": CUTOFF},
        "train": {"epoch": 1, "per_epoch": 1, "device": "cpu", "scheduler_param": {"gamma": 0.99}},
        "data": {"batch_size": 1, "load_trainset_path": [str(write_frame(folder))]},
    }
    (folder / "input.yaml").write_text(yaml.safe_dump(settings))
    sys.argv[1:] = [str(folder / "input.yaml"), "--working_dir", str(folder)]
    with contextlib.chdir(folder):
        command.main()
    shutil.move(folder / "checkpoint_1.pth", folder / "default.pth")


def write_as_if_accelerated(folder):
    """FlashTP needs a GPU. Its checkpoints differ in one setting, and have no Clebsch–Gordan coefficients."""
    checkpoint = torch.load(folder / "base.pth", weights_only=False)
    tensors = {name: tensor for name, tensor in checkpoint["model_state_dict"].items() if "_w3j_" not in name}
    config = checkpoint["config"] | {"use_flash_tp": True}
    torch.save({"config": config, "model_state_dict": tensors}, folder / "flash.pth")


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
    e3nn.set_optimization_defaults(optimize_einsums=False, jit_script_fx=False)  # which take most of the time
    heads = {}
    for name, changes in models().items():
        config = DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | chemical_species_preprocess(SYMBOLS) | COMMON | changes
        model = build_E3_equivariant_model(config)
        randomise(model)
        torch.save({"config": config, "model_state_dict": model.state_dict()}, folder / f"{name}.pth")
        heads[f"{name}.pth"] = list(config.get("_modal_map", [None]))
    if "base.pth" in heads:
        train_with_defaults(folder)
        write_as_if_accelerated(folder)
        published = Path(sevenn.__file__).parent / "pretrained_potentials"
        shutil.copy(published / "SevenNet_0__22May2024/checkpoint_sevennet_0.pth", folder / "22May2024.pth")
        heads |= {name: [None] for name in ("default.pth", "flash.pth", "22May2024.pth")}
    expected = {}
    for name in heads:
        expected[name] = {head or "default": in_float64(folder / name, head) for head in heads[name]}
    write_expected(folder, expected)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
