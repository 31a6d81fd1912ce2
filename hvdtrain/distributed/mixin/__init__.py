"""HorovodMixin, which makes a user's own trainer parallel.

`horovod_mixin` has the methods that users call. Its `distribute` gives each optimizer a `gradients.GradientSum`,
which decides when to sum. `reducer` does the summing, and `loop_checks` refuses loops that would learn something
else on several ranks than on one.
"""
