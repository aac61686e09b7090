"""From an owned graph to a list of kernel launches. Compiles nothing and imports no Numba."""
