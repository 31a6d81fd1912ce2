"""Tiny NequIP models, trained for two steps by the installed nequip-train, and packaged by nequip-package.

nequip 0.14 wrote NequIP-OAM-L and NequIP-MP-L, and gets the models in `EARLY_MODELS`.
"""

import sys
from pathlib import Path

import nequip
import torch
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.model import ModelFromCheckpoint, ModelFromPackage
from nequip.model.modify_utils import only_apply_persistent_modifiers
from nequip.scripts import package, train
from omegaconf import OmegaConf

from tests.programs.peer_files import CUTOFF, SYMBOLS, predictions, write_expected, write_frame

IS_EARLY = nequip.__version__.startswith("0.14.")
if IS_EARLY:
    from nequip.ase import NequIPCalculator
else:
    from nequip.integrations.ase import NequIPCalculator

COMMON = {"seed": 1, "model_dtype": "float64", "type_names": SYMBOLS, "r_max": CUTOFF, "num_bessels": 4}
SHAPE = {"num_layers": 3, "l_max": 2, "radial_mlp_width": 5, "avg_num_neighbors": 3.0}
ZBL = {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": SYMBOLS}
EARLY_MODELS = {
    "oam": {  # the published config of NequIP-OAM-L and NequIP-MP-L, with fewer layers and channels
        "_target_": "nequip.model.FullNequIPGNNModel",
        "irreps_edge_sh": "1x0e+1x1o+1x2e+1x3o",
        "type_embed_num_features": 5,
        "feature_irreps_hidden": ["6x0e+4x1o+2x2e+2x3o", "6x0e+4x1o+2x2e+2x3o", "6x0e"],
        "radial_mlp_depth": [1, 1, 1],
        "radial_mlp_width": [5, 5, 5],
        "bessel_trainable": True,
        "polynomial_cutoff_p": 5,
        "per_type_energy_shifts": {"O": -3.0, "H": -1.1, "Cu": -0.4},
        "per_type_energy_scales": {"O": 0.7, "H": 1.9, "Cu": 0.0},
        "per_type_energy_scales_trainable": True,
        "avg_num_neighbors": 3.0,
        "pair_potential": ZBL,
    },
    "parity": SHAPE
    | {
        "_target_": "nequip.model.NequIPGNNModel",
        "num_features": 2,
        "per_type_energy_scales": 1.4,
        "per_type_energy_shifts": -1.0,
    },
    "no-parity": SHAPE
    | {"_target_": "nequip.model.NequIPGNNModel", "parity": False, "num_features": 2, "avg_num_neighbors": None},
    "xl": SHAPE | {"_target_": "nequip.model.NequIPGNNModel", "num_layers": 2, "l_max": 4, "num_features": 1},
}
MODIFIERS = {  # of the early models; the published ones were trained with OpenEquivariance
    "oam": [{"modifier": "enable_OpenEquivariance"}],
    "parity": [{"modifier": "modify_PerTypeScaleShift", "shifts": {"H": -2.0}, "shifts_trainable": True}],
}
MODELS = {
    "oam": SHAPE
    | {  # the options of NequIP-OAM-L
        "_target_": "nequip.model.PresetNequIPGNNModel",
        "preset": "L",
        "num_features": [6, 4, 3],
        "type_embed_num_features": 5,
        "polynomial_cutoff_p": 5,
        "bessel_trainable": True,
        "per_type_energy_scales": {"O": 0.7, "H": 1.9, "Cu": 1.2},
        "per_type_energy_shifts": {"O": -3.0, "H": -1.1, "Cu": -0.4},
        "per_type_energy_shifts_trainable": True,
        "pair_potential": ZBL,
    },
    "parity": SHAPE
    | {
        "_target_": "nequip.model.NequIPGNNModel",
        "num_layers": 4,
        "l_max": 1,
        "num_features": [3, 2],
        "radial_mlp_depth": 2,
        "learnable_shift": True,
        "per_type_energy_scales": 1.4,
    },
}
TRANSFORMS = {
    "ChemicalSpeciesToAtomTypeMapper": {
        "model_type_names": SYMBOLS,
        "chemical_species_to_atom_type_map": {symbol: symbol for symbol in SYMBOLS},
    },
    "NeighborListTransform": {"r_max": CUTOFF},
}
if IS_EARLY:
    TRANSFORMS["ChemicalSpeciesToAtomTypeMapper"] = {"chemical_symbols": SYMBOLS}


def model_config(name):
    if not IS_EARLY:
        return COMMON | MODELS[name]
    if name in MODIFIERS:
        return {"_target_": "nequip.model.modify", "modifiers": MODIFIERS[name], "model": COMMON | EARLY_MODELS[name]}
    return COMMON | EARLY_MODELS[name]


def config(folder, name):
    frames, loader = str(folder / "frames.xyz"), {"_target_": "torch.utils.data.DataLoader", "batch_size": 1}
    loss = {"_target_": "nequip.train.EnergyForceLoss"}
    saving = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": str(folder), "filename": name}
    is_averaged = name == "oam" or (IS_EARLY and name == "parity")
    return {
        "run": ["train"],
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 0,
            "train_file_path": frames,
            "val_file_path": frames,
            "transforms": [
                {"_target_": f"nequip.data.transforms.{kind}"} | settings for kind, settings in TRANSFORMS.items()
            ],
            "train_dataloader": loader,
            "val_dataloader": loader,
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            "accelerator": "cpu",
            "max_epochs": 2,
            "logger": False,
            "enable_progress_bar": False,
            "callbacks": [saving],
        },
        "training_module": {
            "_target_": f"nequip.train.{'EMA' if is_averaged else 'NequIP'}LightningModule",
            "loss": loss,
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.1},
            "model": model_config(name),
        },
    }


def predicted(models):
    mapper, neighbours = TRANSFORMS.values()
    transforms = [ChemicalSpeciesToAtomTypeMapper(**mapper), NeighborListTransform(**neighbours)]
    return {"default": predictions(NequIPCalculator(models["sole_model"].eval(), "cpu", transforms=transforms))}


def main(folder):
    write_frame(folder)
    expected = {}
    for name in EARLY_MODELS if IS_EARLY else MODELS:
        OmegaConf.clear_resolver("training_data_stats")
        OmegaConf.save(config(folder, name), folder / "config.yaml")
        sys.argv[1:] = ["--config-path", str(folder), "--config-name", "config.yaml"]
        with only_apply_persistent_modifiers(True):  # OpenEquivariance needs a GPU
            train.main()
            expected[f"{name}.ckpt"] = predicted(ModelFromCheckpoint(str(folder / f"{name}.ckpt")))
    for name in ("oam", "no-parity", "xl") if IS_EARLY else ("oam",):
        path = folder / f"{name}.nequip.zip"
        package.main(["build", str(folder / f"{name}.ckpt"), str(path)])
        expected[path.name] = predicted(ModelFromPackage(str(path)))
    write_expected(folder, expected)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
