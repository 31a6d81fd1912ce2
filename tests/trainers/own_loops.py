"""Loops of a user's own, each with its own loader, loss and clipping. Alone, the mixin's methods change nothing."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import hvdtrain
from hvdtrain.testing import record

torch.set_default_dtype(torch.float64)
SAMPLES = [torch.randn(2 + n * 7 % 5, 3, generator=torch.Generator().manual_seed(n)) for n in range(9)]


def collate(samples):
    frames = torch.arange(len(samples)).repeat_interleave(torch.tensor([len(sample) for sample in samples]))
    return {"inputs": torch.cat(samples), "frames": frames}


def model_and_loader(**options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    return model, DataLoader(SAMPLES, batch_size=4, shuffle=True, collate_fn=collate, **options)


def predict(model, batch):
    return {"predicted": model(batch["inputs"])[:, 0], "labels": batch["inputs"].prod(1), "frames": batch["frames"]}


def awkward_loss(model, values):
    """An RMSE over atoms, the largest error of any frame, and a penalty on the weights."""
    errors = values["predicted"] - values["labels"]
    by_frame = errors.new_zeros(int(values["frames"].max()) + 1).index_add(0, values["frames"], errors)
    return errors.square().mean().sqrt() + by_frame.abs().max() + 0.1 * model[3].weight.square().sum()


def gathered(ranks, accumulate, **options):
    model, loader = model_and_loader(**options)
    optimizer = torch.optim.AdamW([*model.parameters(), nn.Parameter(torch.ones(1))], lr=0.05)
    ranks.distribute(model, optimizer)
    loader = ranks.share_batches(loader, cost=len)
    for _ in range(3):
        for number, batch in enumerate(loader, start=1):
            loss = awkward_loss(model, ranks.gather_batch(predict(model, batch), frame_indices=["frames"]))
            loss.backward()
            record("loss", loss)
            if number % accumulate == 0:
                record("norm", nn.utils.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
    record("state", model.state_dict())


def with_closures(ranks, gathers):
    """Ranks without samples do not run the model."""
    model, _ = model_and_loader()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    ranks.distribute(model, optimizer)
    sampler = hvdtrain.BalancedBatchSampler([len(sample) for sample in SAMPLES], batch_size=8)
    for batch, indices in sampler.steps(DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=collate), epoch=0):

        def closure(batch=batch, indices=indices):
            optimizer.zero_grad()
            values = None if batch is None else predict(model, batch)
            if gathers:
                loss = awkward_loss(model, ranks.gather_batch(values, frame_indices=["frames"]))
            elif values is None:
                return None
            else:
                loss = (values["predicted"] - values["labels"]).square().sum() / len(indices)
            loss.backward()
            return loss

        record("loss", optimizer.step(closure))


def refusal(work):
    try:
        work()
    except (hvdtrain.InputError, ValueError) as error:
        return str(error)
    return "nothing was refused"


def mistakes(ranks):
    model, loader = model_and_loader()
    assert "only gather_batch discards" in refusal(lambda: list(ranks.share_batches(loader)))
    assert "cannot be shared" in refusal(lambda: ranks.share_batches(SAMPLES))
    divided = DataLoader(SAMPLES, sampler=torch.utils.data.DistributedSampler(SAMPLES, 2, 0))
    assert "already divides" in refusal(lambda: ranks.share_batches(divided))
    assert "values['x'] is a single number" in refusal(lambda: ranks.gather_batch({"x": torch.tensor(1.0)}))
    assert "a row of values is [1] on rank 0" in refusal(lambda: ranks.gather_batch(torch.ones(1, 1 + ranks.rank)))
    optimizer = torch.optim.SGD(model[0].parameters())
    ranks.distribute(optimizer)
    ranks.gather_batch(model[0](SAMPLES[ranks.rank])).sum().backward()
    model[0](SAMPLES[ranks.rank]).square().sum().backward()
    assert "every loss must be" in refusal(optimizer.step)


if __name__ == "__main__":
    mixin = hvdtrain.HorovodMixin()
    with Path(mixin.output_folder("."), "log").open("x"):  # fails if two ranks get one folder
        gathered(mixin, accumulate=1)
    gathered(mixin, accumulate=2, num_workers=1, persistent_workers=True)
    with_closures(mixin, gathers=True)
    with_closures(mixin, gathers=False)
    if mixin.world_size > 1:
        mistakes(mixin)
