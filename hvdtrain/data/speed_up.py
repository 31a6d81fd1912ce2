"""What more ranks would gain, worked out from the sizes of the frames in a run's first batches."""

from itertools import islice

import numpy as np

from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.distributed.sampler import assign_by_cost

_FRAMES_SIMULATED = 3000
# In edges that take as long, from profiles of the default network on a CPU.
_COST_ON_EVERY_RANK = 2000
_COST_OF_THE_UPDATE = 1400
_LEAST_EFFICIENCY = 0.6
_MOST_RANKS = 1024


class SpeedUp:
    """An estimate of how well some number of ranks share a run's steps."""

    def __init__(self, train: FrameSet, config: Config) -> None:
        training = config.training
        batches = plan.global_batches(train, training.batch_size, config.seed, epoch=0)
        self._whole_costs: list[np.ndarray] = []  # for each step, of the frames that go to one rank each
        self._split_cost = 0.0  # of the frames that all ranks take together
        for batch in islice(batches, max(1, _FRAMES_SIMULATED // training.batch_size)):
            is_split = batch.column("edges") > (training.split_above or np.inf)
            costs = plan.costs(batch)
            self._whole_costs.append(costs[~is_split])
            self._split_cost += costs[is_split].sum()

    def balance(self, ranks: int) -> float:
        """A rank's mean work divided by the busiest rank's. At 1, no rank ever waits for another."""
        return self._busiest(1) / ranks / self._busiest(ranks)

    def useful_ranks(self) -> int:
        """The most ranks that are at least 60% as fast as that many separate processes. Above 16, few are tried."""
        alone = self._time(1)
        useful = ranks = 1
        while ranks < _MOST_RANKS:
            ranks += 2 ** max(0, ranks.bit_length() - 4)
            efficiency = alone / self._time(ranks) / ranks
            if efficiency >= _LEAST_EFFICIENCY:
                useful = ranks
            elif ranks >= 2 * useful:  # it does not fall steadily, since some counts divide a batch better
                break
        return useful

    def _time(self, ranks: int) -> float:
        steps = len(self._whole_costs)
        return self._busiest(ranks) + steps * (_COST_ON_EVERY_RANK + _COST_OF_THE_UPDATE / ranks)

    def _busiest(self, ranks: int) -> float:
        """The work of each step's busiest rank, summed over the steps."""
        total = self._split_cost / ranks
        for costs in self._whole_costs:
            total += np.bincount(assign_by_cost(costs, ranks), costs, minlength=1).max()
        return float(total)
