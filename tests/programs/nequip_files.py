"""Tiny NequIP models, trained for two steps by nequip-train, and one of them packaged by nequip-package."""

import sys
from pathlib import Path

import ase.io
import torch
from ase.calculators.emt import EMT
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.integrations.ase import NequIPCalculator
from nequip.model import ModelFromCheckpoint, ModelFromPackage
from nequip.scripts import package, train
from omegaconf import OmegaConf

from tests.programs.peer_files import CUTOFF, SYMBOLS, crystal, predictions, write_expected

SHAPE = {"num_layers": 3, "l_max": 2, "radial_mlp_width": 5, "num_bessels": 4, "avg_num_neighbors": 3.0}
MODELS = {
    "oam": {  # the options of NequIP-OAM-L
        "_target_": "nequip.model.PresetNequIPGNNModel",
        "preset": "L",
        "num_features": [6, 4, 3],
        "type_embed_num_features": 5,
        "polynomial_cutoff_p": 5,
        "bessel_trainable": True,
        "per_type_energy_scales": {"O": 0.7, "H": 1.9, "Cu": 1.2},
        "per_type_energy_shifts": {"O": -3.0, "H": -1.1, "Cu": -0.4},
        "per_type_energy_shifts_trainable": True,
        "pair_potential": {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": SYMBOLS},
    },
    "parity": {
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


def config(folder, name):
    frames, loader = str(folder / "frames.xyz"), {"_target_": "torch.utils.data.DataLoader", "batch_size": 1}
    loss = {"_target_": "nequip.train.EnergyForceLoss"}
    saving = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": str(folder), "filename": name}
    common = {"seed": 1, "model_dtype": "float64", "type_names": SYMBOLS, "r_max": CUTOFF}
    return {
        "run": ["train"],
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 0,
            "train_file_path": frames,
            "val_file_path": frames,
            "transforms": [{"_target_": f"nequip.data.transforms.{kind}"} | own for kind, own in TRANSFORMS.items()],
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
            "_target_": f"nequip.train.{'EMA' if name == 'oam' else 'NequIP'}LightningModule",
            "loss": loss,
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.1},
            "model": common | SHAPE | MODELS[name],
        },
    }


def predicted(models):
    mapper, neighbours = TRANSFORMS.values()
    transforms = [ChemicalSpeciesToAtomTypeMapper(**mapper), NeighborListTransform(**neighbours)]
    return {"default": predictions(NequIPCalculator(models["sole_model"].eval(), "cpu", transforms=transforms))}


def main(folder):
    atoms = crystal()
    atoms.calc = EMT()
    atoms.get_forces()
    ase.io.write(folder / "frames.xyz", atoms)
    expected = {}
    for name in MODELS:
        OmegaConf.clear_resolver("training_data_stats")
        OmegaConf.save(config(folder, name), folder / "config.yaml")
        sys.argv[1:] = ["--config-path", str(folder), "--config-name", "config.yaml"]
        train.main()
        expected[f"{name}.ckpt"] = predicted(ModelFromCheckpoint(str(folder / f"{name}.ckpt")))
    package.main(["build", str(folder / "oam.ckpt"), str(folder / "oam.nequip.zip")])
    expected["oam.nequip.zip"] = predicted(ModelFromPackage(str(folder / "oam.nequip.zip")))
    write_expected(folder, expected)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]))
