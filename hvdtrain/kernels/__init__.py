"""The fused kernels, and the reference kernels in plain torch that define them."""
