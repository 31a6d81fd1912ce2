"""The fused kernels on a CPU: their C source, its compilation, and their calls."""
