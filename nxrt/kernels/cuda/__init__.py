"""CUDA kernels, in numba.cuda's Python. Importing them needs the `cuda` extra.

`specs/cuda.py` describes each. Generated functions read and write its elements.
"""
