"""A PyTorch Geometric network with batch normalisation, on synthetic graphs of unequal size.

python examples/pyg_batchnorm.py [OUT.safetensors]
horovodrun -np 2 python examples/pyg_batchnorm.py [OUT.safetensors]
"""

import sys

import torch
from safetensors.torch import save_file
from torch_geometric import nn as gnn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_runstats import Reduction, RunningStats

import hvdtrain

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # No bias before the normalisation: its gradient would be rounding error alone, which Adam magnifies.
        self.first = gnn.GraphConv(3, 16, bias=False)
        self.norm = gnn.BatchNorm(16)
        self.last = gnn.GraphConv(16, 1)

    def forward(self, graphs):
        hidden = self.norm(self.first(graphs.x, graphs.edge_index)).tanh()
        return gnn.global_mean_pool(self.last(hidden, graphs.edge_index), graphs.batch)


def random_graph():
    nodes = int(torch.randint(3, 40, ()))
    features = torch.randn(nodes, 3)
    edges = torch.randint(nodes, (2, 3 * nodes))
    target = features[edges[0], 0].mean().view(1, 1)
    return Data(x=features, edge_index=edges, y=target)


class Trainer(hvdtrain.HorovodMixin):
    def __init__(self):
        super().__init__()
        self.model = Network().to(self.local_device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.distribute(self.model, self.optimizer)  # batch normalisation now spans the ranks

    def fit(self, train, validation, epochs):
        sampler = hvdtrain.BalancedBatchSampler([graph.num_edges for graph in train], batch_size=8)
        loader = DataLoader(train, batch_sampler=sampler)
        for epoch in range(epochs):
            self.model.train()
            for graphs, indices in sampler.steps(loader, epoch):
                self.optimizer.zero_grad()
                if graphs is not None:
                    graphs = graphs.to(self.local_device)
                    errors = self.model(graphs) - graphs.y
                    loss = errors.square().sum() / len(indices)  # divided by the size of the global batch
                    loss.backward()
                self.optimizer.step()
            result = self.validate(validation)
            if self.is_writer:
                print(f"epoch {epoch + 1} rmse {result:.12f}")

    @torch.no_grad()
    def validate(self, validation):
        self.model.eval()
        sampler = hvdtrain.BalancedBatchSampler([graph.num_edges for graph in validation], 8, shuffle=False)
        rmse = RunningStats(reduction=Reduction.RMS)
        for graphs in DataLoader(validation, batch_sampler=sampler):
            rmse.accumulate_batch(self.model(graphs.clone().to(self.local_device)).cpu() - graphs.y)
        return self.merge_stats(rmse).current_result().item()


if __name__ == "__main__":
    trainer = Trainer()
    trainer.fit([random_graph() for _ in range(65)], [random_graph() for _ in range(17)], epochs=5)
    if trainer.is_writer and sys.argv[1:]:
        save_file(trainer.model.state_dict(), sys.argv[1])
