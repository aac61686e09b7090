"""The CPU's half of the compiler: layouts, packing, blocking and kernel source."""
