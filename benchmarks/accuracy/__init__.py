"""The test errors of trained models."""
