"""The parts of the check. Each runs in a process of its own, and uses only hvdtrain's public interface."""
