"""Running on several processes, called ranks, with Horovod. Nothing here knows about atoms.

Start at `horovod_ranks.join_ranks`. It returns a `runtime.ranks.Ranks`, which is all that the rest of hvdtrain knows
of other processes. On the way there:

1. `launchers` reads from the environment which rank this process is. A lone process never imports Horovod.
2. `engine` starts Horovod. Under any launcher but horovodrun, the ranks first find each other through `rendezvous`,
   on the interface that `network` chooses.
3. `devices` and `threads` give the rank its GPU and its share of the cores.

The `Engine` has the collectives, which are the calls that all ranks make together, and puts a time limit on them.
Those of a step are `direct`. `gpu_watch` limits their time on a GPU, and `hosts` names a host that is lost.
`HorovodRanks` builds the `Ranks` protocol from those, with `batchnorm` and `runstats` for statistics over all ranks'
samples. `sampler` divides a batch among the ranks, and `failures` ends a job so that the cause is shown once.

Gradients are summed in two ways. hvdtrain's trainer has one flat gradient and a fixed order of calls, and uses
`HorovodRanks.sum_gradient`. A user's trainer has any optimizer and any order of calls, and uses `mixin`.

`self_test` starts a small job to try an installation, for `hvdtrain doctor` and `hvdtrain install-horovod`.
"""
