"""Factories as users write them. As a program, trains with batch normalisation: own_models.py DATA OUTPUT."""

import sys
from pathlib import Path

import torch
from torch import nn

import hvdtrain
from tests import samples


class PairNetwork(nn.Module):
    def __init__(self, elements, cutoff, width=4, norm=None, shape=(-1,)):
        super().__init__()
        self.cutoff, self.shape = cutoff, shape
        self.embedding, self.radial = nn.Embedding(len(elements), width), nn.Linear(1, width, bias=False)
        self.edge_norm, self.atom_norm = (
            nn.Identity() if norm is None else nn.BatchNorm1d(width, **norm) for _ in "ab"
        )
        self.readout, self.unused = nn.Linear(width, 1), nn.Linear(2, 2)

    def forward(self, graph):
        senders, receivers = graph.edge_index
        distances = graph.edge_vectors.norm(dim=1, keepdim=True)
        messages = self.edge_norm(self.radial(distances).sin()) * self.embedding(graph.species)[senders]
        sums = torch.zeros(len(graph.species), messages.shape[1], device=messages.device)
        sums = sums.index_add(0, receivers, messages * (1 - distances / self.cutoff) ** 2)
        return self.readout(self.atom_norm(sums).tanh()).reshape(self.shape)


def config(data, output, **options):
    model = {"name": "tests.programs.own_models:PairNetwork", "cutoff": 3.5, "options": options}
    # The last batch has two frames, so that of three ranks one is empty.
    sections = {"training": {"batch_size": 7, "epochs": 8}, "optimizer": {"name": "adamw", "weight_decay": 0.1}}
    return samples.config(data, output, **sections) | {"model": model}


def normalise(rows, trainer=None):
    """Two steps on a loss with a double backward. Returns the model's state and the last input gradient."""
    torch.manual_seed(0)
    layers = [nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4, momentum=None), nn.Tanh(), nn.BatchNorm1d(4, affine=False)]
    model = nn.Sequential(*layers).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if trainer:
        trainer.distribute(model, optimizer)
    slopes = torch.zeros(0, 3, 2)
    for inputs in 5 + torch.randn(2, 7, 3, 2, dtype=torch.float64):
        optimizer.zero_grad()
        if rows is not None:
            inputs = inputs[rows].requires_grad_()
            (slopes,) = torch.autograd.grad(model(inputs).sin().sum(), inputs, create_graph=True)
            slopes.square().sum().backward()
        optimizer.step()
    return model.state_dict() | {"slopes": slopes.detach()}


# Three ranks' rows: unequal, with a tensor of no rows, and with a rank that never runs the model.
SHARDS = {
    "unequal": [slice(0, 1), slice(1, 3), slice(3, 7)],
    "no_rows": [slice(0, 2), slice(2, 2), slice(2, 7)],
    "idle": [None, slice(0, 6), slice(6, 7)],
}

if __name__ == "__main__":
    from safetensors.torch import save_file

    data, output = map(Path, sys.argv[1:])
    hvdtrain.train(config(data, output / "run", norm={}))
    trainer = hvdtrain.HorovodMixin()
    for name, shards in SHARDS.items():
        save_file(normalise(shards[trainer.rank], trainer), output / f"{name}.{trainer.rank}")
