"""Building Horovod for the installed torch.

`installer` looks for a wheel in the cache and otherwise builds one. `horovod_source` gives it the patched source,
and `build_tools` and `cuda_toolkit` give it the compilers.
"""
