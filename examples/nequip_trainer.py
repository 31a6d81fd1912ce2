"""A hand-written trainer around the nequip package's own model, on synthetic copper labelled with EMT.

python examples/nequip_trainer.py [OUT.safetensors]
horovodrun -np 2 python examples/nequip_trainer.py [OUT.safetensors]
"""

import sys

import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from nequip.data import AtomicDataDict, from_ase
from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform
from nequip.model import NequIPGNNModel
from nequip.utils.global_state import set_global_state
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torch_ema import ExponentialMovingAverage
from torch_runstats import Reduction, RunningStats

import hvdtrain

CUTOFF = 3.5


def frame(seed):
    """Return a rattled copper cell as nequip's input, with EMT's forces as its target."""
    atoms = bulk("Cu", cubic=True).repeat((1 + seed % 3, 1, 1))
    atoms.rattle(0.1, seed=seed)
    data = from_ase(atoms)
    data = ChemicalSpeciesToAtomTypeMapper(["Cu"])(data)
    data = NeighborListTransform(r_max=CUTOFF)(data)
    return data | {"target": torch.tensor(EMT().get_forces(atoms))}


def collate(frames):
    """Return the frames as one batch of inputs, and their forces."""
    inputs = [dict(data) for data in frames]
    targets = [data.pop("target") for data in inputs]
    return AtomicDataDict.batched_from_list(inputs), torch.cat(targets)


class Trainer(hvdtrain.HorovodMixin):
    def __init__(self):
        super().__init__()
        shape = {"num_layers": 2, "l_max": 1, "num_features": 8, "radial_mlp_width": 16, "avg_num_neighbors": 12.0}
        scaling = {"per_type_energy_scales": 1.0, "per_type_energy_shifts": 0.0}
        self.model = NequIPGNNModel(seed=0, model_dtype="float64", r_max=CUTOFF, type_names=["Cu"], **shape, **scaling)
        self.model.to(self.local_device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.05)
        self.ema = ExponentialMovingAverage(self.model.parameters(), decay=0.99)
        self.distribute(self.model, self.optimizer, self.ema)

    def force_errors(self, batch):
        inputs, target = batch
        return self.model(AtomicDataDict.to_(inputs, self.local_device))["forces"] - target.to(self.local_device)

    def loader(self, frames, shuffle):
        edge_counts = [data["edge_index"].shape[1] for data in frames]
        sampler = hvdtrain.BalancedBatchSampler(edge_counts, batch_size=4, shuffle=shuffle)
        return DataLoader(frames, batch_sampler=sampler, collate_fn=collate)

    def fit(self, train, validation, epochs):
        loader = self.loader(train, shuffle=True)
        for epoch in range(epochs):
            for batch, indices in loader.batch_sampler.steps(loader, epoch):
                self.optimizer.zero_grad()
                if batch is not None:
                    components = sum(train[index]["target"].numel() for index in indices)
                    loss = self.force_errors(batch).square().sum() / components  # those of the global batch
                    loss.backward()
                self.reduce_gradients(self.optimizer)  # so that the whole gradient is clipped
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.ema.update()

            rmse = RunningStats(dim=(3,), reduction=Reduction.RMS, reduce_dims=0)
            with self.ema.average_parameters():
                for batch in self.loader(validation, shuffle=False):
                    rmse.accumulate_batch(self.force_errors(batch).detach().cpu())
            result = self.merge_stats(rmse).current_result().item()
            if self.is_writer:
                print(f"epoch {epoch + 1} rmse {result:.12f}")


if __name__ == "__main__":
    set_global_state()  # nequip's, which also makes float64 the default
    trainer = Trainer()
    trainer.fit([frame(seed) for seed in range(25)], [frame(seed) for seed in range(25, 30)], epochs=5)
    if trainer.is_writer and sys.argv[1:]:
        trainer.ema.copy_to()
        save_file({name: weights.detach() for name, weights in trainer.model.named_parameters()}, sys.argv[1])
