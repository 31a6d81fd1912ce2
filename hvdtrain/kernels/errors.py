"""The error that makes a network fall back to plain torch."""


class KernelsUnavailable(Exception):
    """The fused kernels cannot be built or trusted. The message gives the reason and the cure."""
