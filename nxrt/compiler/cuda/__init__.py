"""The GPU's half of the compiler: layouts, the choice of kernels, and their generated source."""
