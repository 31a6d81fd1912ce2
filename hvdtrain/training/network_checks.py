"""Refusing the layers of a user's network that would make the result depend on how frames are divided."""

from torch import nn

from hvdtrain.config.schema import Config
from hvdtrain.distributed.batchnorm import batch_norm_layers
from hvdtrain.distributed.dropout import dropout_layers
from hvdtrain.runtime.errors import InputError


def require_same_result_on_all_ranks(network: nn.Module, config: Config) -> None:
    """Refuse dropout, and batch normalisation whose statistics would depend on the division of the batch."""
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
    if config.data.old_rules:  # a run that began with dropout goes on with it
        return
    with_dropout = dropout_layers(network)
    if with_dropout:
        raise InputError(
            f"The model has dropout in {with_dropout[0]}. Its random masks would change with the number of ranks and "
            "with every restart, and so would the result. Set its rate to 0; optimizer.weight_decay also counters "
            "overfitting."
        )
