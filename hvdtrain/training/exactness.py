"""What in a user's model would make the result depend on how frames are divided."""

import logging

from torch import nn

from hvdtrain.config.schema import Config
from hvdtrain.distributed.batchnorm import batch_norm_layers
from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)


def require_exact(network: nn.Module, config: Config) -> None:
    for name, layer in batch_norm_layers(network).items():
        if config.training.max_edges is not None:
            raise InputError(
                f"training.max_edges cannot be used with the batch normalisation in {name}: each micro-batch would "
                "be normalised by its own statistics, and the result would change. Remove training.max_edges, or "
                "use LayerNorm."
            )
        if not layer.track_running_stats:
            raise InputError(
                f"The batch normalisation in {name} has no running statistics, so a frame's energy would depend on "
                "the frames evaluated beside it. Set track_running_stats=True."
            )
    for name, module in network.named_modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) and module.p:
            log.warning("%s is dropout. Its random masks, and so the result, change with ranks and restarts.", name)
            return
