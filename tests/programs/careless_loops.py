"""Loops that leave the usual order of calls, rightly or wrongly. Each runs alike alone and as a rank."""

import contextlib
import logging

import numpy as np
import torch

import hvdtrain

INPUTS = torch.randn(4, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))

# `first` is a pass that only one rank makes, and `by_hand` writes a gradient without autograd.
RIGHT = {
    "skipped step": "backward reduce clear backward step",
    "skipped step, then idle ranks": "backward reduce clear first step",
    "skipped step, cleared in place": "backward reduce zero first step",
    "two sums": "backward reduce reduce step",
    "two sums around clipping": "backward reduce clip reduce step",
    "accumulating after a sum": "backward reduce first step",
    "accumulating between sums": "backward reduce backward reduce clip step",
    "a sum that is replaced by its half": "backward reduce halved_copy step",
    "halving before the sum": "backward halve step",
    "gradients by hand": "by_hand reduce by_hand step by_hand reduce by_hand reduce step",
    "a discarded pass": "backward zero first step",
}
WRONG = {
    "clipping before the sum": "backward clip step clear backward clip step",
    "clipping that has not bitten yet": "backward loose_clip step",
    "all ranks on all data": "everything step clear " * 4,
}


@contextlib.contextmanager
def recorded_warnings():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("hvdtrain").addHandler(handler)
    yield messages
    logging.getLogger("hvdtrain").removeHandler(handler)


def run(ranks, script):
    weights = torch.nn.Parameter(torch.ones(3, dtype=torch.float64))
    optimizer, flags = torch.optim.SGD([weights], lr=0.01), []
    ranks.distribute(optimizer)
    mine = INPUTS[ranks.share(np.ones(len(INPUTS)))]

    def backward(inputs):
        if len(inputs):
            (inputs @ weights).square().sum().backward()

    actions = {
        "backward": lambda: backward(mine),
        "first": lambda: backward(INPUTS[:1] if ranks.rank == ranks.world_size - 1 else []),
        "everything": lambda: backward(INPUTS),
        "by_hand": lambda: setattr(weights, "grad", mine.sum(0)),
        "reduce": lambda: flags.append(ranks.reduce_gradients(optimizer, [len(mine), ranks.is_writer])),
        "clear": optimizer.zero_grad,
        "zero": lambda: optimizer.zero_grad(set_to_none=False),
        "clip": lambda: torch.nn.utils.clip_grad_norm_(weights, 0.01),
        "loose_clip": lambda: torch.nn.utils.clip_grad_norm_(weights, 1e6),
        "halve": lambda: weights.grad.div_(2),
        "halved_copy": lambda: setattr(weights, "grad", weights.grad / 2),
        "step": optimizer.step,
    }
    try:
        for word in script.split():
            actions[word]()
    except hvdtrain.InputError as error:
        return {"refusal": str(error)}
    return {"weights": weights.tolist(), "flags": repr(flags)}


def step_after_changes(ranks):
    """The weights after steps between which a transposed parameter is frozen, thawed and converted to float64."""
    model = torch.nn.Module()
    model.weights = torch.nn.Parameter(torch.ones(2, 3).T)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    ranks.distribute(optimizer)
    model.requires_grad_(False)
    optimizer.step()
    model.requires_grad_(True)
    ranks.reduce_gradients(optimizer)
    model.double()
    (INPUTS[ranks.share(np.ones(len(INPUTS)))] @ model.weights).square().sum().backward()
    with torch.no_grad():
        optimizer.step()
    return model.weights.tolist()


def sampled_steps(seed):
    """The refusal of a loop that shares its batches and steps an optimizer, if there is one."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.01)
    sampler = hvdtrain.BalancedBatchSampler(np.ones(6), batch_size=6, seed=seed)
    try:
        for _ in sampler.steps(sampler, epoch=0):
            optimizer.step()
    except hvdtrain.InputError as error:
        return str(error)
    return None


def gathered(ranks):
    try:
        tensor = repr(ranks.gather(torch.ones(1)))
    except TypeError as error:
        tensor = str(error)
    return [repr(ranks.gather({1: (2, 3)})[0]), tensor]
