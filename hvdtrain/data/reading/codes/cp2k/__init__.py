"""The output of CP2K."""
