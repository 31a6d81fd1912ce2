"""A network's layers, both in plain torch (the reference) and as generated C and Triton code (the fused kernels).

The folder uses these terms, and docs/contributing.md follows one operation through all of them.

    block      One operation of a layer, with its weights' shapes, its reference and its steps (`blocks/`).
               A layer is a list of blocks (`LayerLayout.blocks`).
    variable   A matrix that a layer computes, such as `mixed_1o`. It holds the features of one irrep.
    phase      A variable's value or one of its three derivatives (`phases`). An array is a variable or a weight in
               one phase, and a pass computes one phase of every variable (`passes`).
    step       A piece of a block that reads some variables and writes others. It has kernels for each phase (`steps`).
    formula    A step's arithmetic for one channel. It is written for the values, and the rest is derived (`formulas`).
    kernel     The description of one launch (`kernel_types`), which `c/` and `triton/` print as source and run.
               Where a step has formulas, its kernel has a loop over the channels for each.
    program    All the kernels of a network, in their order (`program`).

Beside its input, every layer reads the `geometry`, which is each pair's length and harmonics, and a `table` of radial
weights, which `models/radial.py` computes.

`choosing.select_kernels` builds and checks the fused kernels. `passes.propagate` runs them, and `reference.propagate`
does the same work in plain torch. `python -m hvdtrain.kernels --help` shows how to print the generated source.
"""
