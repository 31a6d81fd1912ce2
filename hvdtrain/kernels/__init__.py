"""The fused convolution and its plain-torch twin."""
