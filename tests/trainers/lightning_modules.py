"""Modules of a user's own, in both of Lightning's packages: lightning_modules.py EPOCHS [CHECKPOINT]."""

import logging
import sys
from importlib import import_module

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError, PearsonCorrCoef

import hvdtrain
from hvdtrain.lightning import HorovodStrategy
from hvdtrain.testing import record
from tests.programs.careless_loops import recorded_warnings
from tests.trainers import ON_RANKS, callbacks

POINTS = torch.randn(22, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def module_of(package, loss_fn, dropout=0.0, logs_rmse=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            layers = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(dropout), nn.Linear(4, 1)
            self.network = nn.Sequential(*layers).double()
            self.loss_fn = loss_fn
            self.train_error = MeanSquaredError(squared=False).set_dtype(torch.float64)
            self.correlation = PearsonCorrCoef().set_dtype(torch.float64)
            self.steps_seen = []

        def training_step(self, batch, batch_idx):
            predicted, labels = self.network(batch)[:, 0], batch.prod(1)
            self.steps_seen.append(batch_idx)
            self.train_error.update(predicted.detach(), labels)
            loss = self.loss_fn(predicted, labels)
            self.log("train_loss", loss, on_epoch=True)
            self.log("train_error", self.train_error, on_step=False, on_epoch=True)
            return {"loss": loss}

        def validation_step(self, batch, batch_idx):
            predicted, labels = self.network(batch)[:, 0], batch.prod(1)
            errors = (predicted - labels).abs()
            self.correlation.update(predicted, labels)
            self.log_dict({"val_error": errors.mean(), "correlation": self.correlation}, batch_size=len(batch))
            self.log("val_mean_of_batches", errors.mean(), batch_size=1, sync_dist=True)
            self.log("val_largest", errors.max(), reduce_fx="max")
            self.log("val_total", errors.sum(), reduce_fx=torch.sum, sync_dist=True)
            if logs_rmse:
                self.log("val_rmse", errors.square().mean().sqrt())

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_error"}}

    return Module()


def fit(name, module, epochs, checkpoint=None, gather=(), **options):
    package = import_module(name)
    saving = package.callbacks.ModelCheckpoint(name, monitor="val_error", save_last=True, save_top_k=-1)
    stopping = package.callbacks.EarlyStopping("val_error", min_delta=9, patience=3)
    trainer = package.Trainer(
        strategy=HorovodStrategy(gather) if ON_RANKS else "auto",
        accelerator="cpu",
        max_epochs=epochs,
        gradient_clip_val=0.5,
        callbacks=[callbacks.for_package(name), saving, stopping],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loaders = DataLoader(POINTS[:12], batch_size=5, shuffle=True), DataLoader(POINTS[12:], batch_size=4)
    trainer.fit(module, *loaders, ckpt_path=checkpoint and f"{name}/{checkpoint}")
    record("the end", {"epoch": trainer.current_epoch, "steps": module.steps_seen, "best": saving.best_model_score})


def rmse(predicted, labels):
    return (predicted - labels).square().mean().sqrt()


def refusal(module):
    try:
        fit("lightning.pytorch", module, 1, default_root_dir="refused")
    except hvdtrain.InputError as error:
        return str(error)
    return "nothing was refused"


def mistakes(package):
    assert "its loss is not one mean over the samples" in refusal(module_of(package, rmse))
    assert "dropout in network.3" in refusal(module_of(package, rmse, dropout=0.1))
    manual = module_of(package, rmse)
    manual.automatic_optimization = False
    try:
        package.Trainer(strategy=HorovodStrategy(), accelerator="cpu").fit(manual, DataLoader(POINTS))
    except hvdtrain.InputError as error:
        assert "manual optimisation" in str(error)
    else:
        raise AssertionError("manual optimisation was not refused")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    logging.getLogger("hvdtrain").setLevel(logging.WARNING)
    epochs, *checkpoint = sys.argv[1:]
    lightning, pytorch_lightning = import_module("lightning.pytorch"), import_module("pytorch_lightning")
    with recorded_warnings() as warnings:
        fit("lightning.pytorch", module_of(lightning, nn.MSELoss()), int(epochs), *checkpoint)
        options = {"gather": "loss_fn", "accumulate_grad_batches": 2}
        fit("pytorch_lightning", module_of(pytorch_lightning, rmse), int(epochs), *checkpoint, **options)
    assert warnings == []
    if ON_RANKS and checkpoint:
        mistakes(lightning)
        module = module_of(lightning, nn.MSELoss(), logs_rmse=True)
        with recorded_warnings() as warnings:
            trainer = lightning.Trainer(strategy=HorovodStrategy(), accelerator="cpu", logger=False)
            trainer.validate(module, DataLoader(POINTS, batch_size=5), verbose=False)
        assert ["'val_rmse'" in warning for warning in warnings] == [True] * trainer.is_global_zero
