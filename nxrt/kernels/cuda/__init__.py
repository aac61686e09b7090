"""CUDA kernels, in numba.cuda's Python. Importing them needs the `cuda` extra.

Each kernel is made by a factory, from the generated functions that read and write its elements.
It takes one tuple of pointers and int64s, which starts with its own sizes.
"""
