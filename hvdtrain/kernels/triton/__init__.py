"""The fused kernels on a CUDA GPU: their Triton source and their launches."""
