"""Hand-written CPU kernels."""
