"""A complete trainer for one process."""
