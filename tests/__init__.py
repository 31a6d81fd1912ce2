import gc

gc.set_threshold(100_000)  # every program of the tests imports torch, which is a third quicker this way
