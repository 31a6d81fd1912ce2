"""A Lightning callback that records the metrics, the module's state and that of any EMA callback."""

from importlib import import_module

import torch
from torchmetrics import Metric

from hvdtrain.testing import record


def for_package(name):
    class Recorder(import_module(name).Callback):
        def setup(self, trainer, module, stage):
            """Metrics add up in float32 even if the model has float64."""
            torch.set_default_dtype(torch.float64)
            for part in module.modules():
                if isinstance(part, Metric):
                    part.set_dtype(torch.float64)

        def on_train_epoch_end(self, trainer, module):
            record("metrics", dict(sorted(trainer.callback_metrics.items())))
            record("state", module.state_dict())
            averages = [callback.ema for callback in trainer.callbacks if hasattr(callback, "ema")]
            record("EMA", [average.shadow_params for average in averages])

        def on_test_end(self, trainer, module):
            record("test metrics", dict(sorted(trainer.callback_metrics.items())))

    return Recorder()
