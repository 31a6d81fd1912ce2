"""An LSTM on synthetic sequences of unequal length.

python examples/lstm.py [OUT.safetensors]
horovodrun -np 2 python examples/lstm.py [OUT.safetensors]
"""

import sys

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader
from torch_runstats import Reduction, RunningStats

import hvdtrain

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 16)
        self.readout = nn.Linear(16, 1)

    def forward(self, packed):
        _, (last_hidden, _) = self.lstm(packed)
        return self.readout(last_hidden[0])


def collate(sequences):
    """Return a packed batch and its targets. The task is to give the mean of the first feature."""
    targets = torch.stack([sequence[:, :1].mean(0) for sequence in sequences])
    return nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False), targets


class Trainer(hvdtrain.HorovodMixin):
    def __init__(self):
        super().__init__()
        self.model = Network().to(self.local_device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.distribute(self.model, self.optimizer)

    def errors(self, batch):
        packed, targets = batch
        return self.model(packed.to(self.local_device)) - targets.to(self.local_device)

    def fit(self, sequences, epochs):
        sampler = hvdtrain.BalancedBatchSampler([len(sequence) for sequence in sequences], batch_size=8)
        loader = DataLoader(sequences, batch_sampler=sampler, collate_fn=collate)
        for epoch in range(epochs):
            rmse = RunningStats(reduction=Reduction.RMS)
            for batch, indices in sampler.steps(loader, epoch):
                self.optimizer.zero_grad()
                if batch is not None:  # a rank's share of a batch can be empty
                    errors = self.errors(batch)
                    loss = errors.square().sum() / len(indices)  # divided by the size of the global batch
                    loss.backward()
                    rmse.accumulate_batch(errors.detach().cpu())
                self.optimizer.step()
            result = self.merge_stats(rmse).current_result().item()
            if self.is_writer:
                print(f"epoch {epoch + 1} rmse {result:.12f}")


if __name__ == "__main__":
    trainer = Trainer()
    lengths = torch.randint(2, 40, (65,))
    trainer.fit([torch.randn(length, 2) for length in lengths], epochs=5)
    if trainer.is_writer and sys.argv[1:]:
        save_file({name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}, sys.argv[1])
