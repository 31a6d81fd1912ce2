"""Tests for the authors of models and of trainers."""

from hvdtrain.testing.architectures import ArchitectureTests
from hvdtrain.testing.comparing import compare_ranks
from hvdtrain.testing.recording import record

__all__ = ["ArchitectureTests", "compare_ranks", "record"]
