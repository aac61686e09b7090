"""Everything that Numba compiles. Only `specs` is imported unless a kernel must be built."""
