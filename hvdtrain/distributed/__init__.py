"""Horovod, launchers and devices. Nothing here knows about atoms."""
