"""What a training step on two ranks loses to waiting and to exchanging gradients."""

from collections.abc import Iterator

from benchmarks.harness import Options, spread
from benchmarks.inputs import ACAC, MPTRJ, data_file, model_m
from benchmarks.turns import Program, take_turns


def single_steps(options: Options) -> Iterator[str]:
    """A step of M on two ranks, beside two independent processes with half the batch each.

    Those repeat the update as the ranks do, so this is kinder to the ranks than the part `epochs`.
    """
    cases = [("MPtrj", MPTRJ, "adam", 16, 32), ("Acetylacetone", ACAC, "soap", 10, 80)]
    for title, name, optimizer, batch_size, steps in cases:
        data = data_file(name, options)
        whole_batch = model_m(data, batch_size, options)
        half_batch = model_m(data, batch_size // 2, options)
        for config in (whole_batch, half_batch):
            config["optimizer"]["name"] = optimizer
        contenders = {
            "apart": [Program(half_batch | {"seed": seed}) for seed in (1, 2)],
            "together": [Program(whole_batch, ranks=2)],
        }
        apart, together = take_turns(contenders, steps, options).values()
        efficiency = spread(apart.seconds / together.seconds, ".0%")
        yield f"{title} with {optimizer}, batch {batch_size}: {apart} apart, {together} on two ranks, {efficiency}"
