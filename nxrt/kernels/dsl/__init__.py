"""The vector language that kernels are written in."""
