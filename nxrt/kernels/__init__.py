"""Everything that Numba compiles. Nothing here is imported unless a kernel must be built."""
