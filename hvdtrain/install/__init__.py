"""Building Horovod for the installed torch."""
