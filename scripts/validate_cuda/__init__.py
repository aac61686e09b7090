"""Proves the CUDA provider on a GPU, with no network and within a time budget. See docs/cuda.md.

`__main__` and what it imports need only `packaging`, since they run before the missing packages
are supplied. Each check imports the rest in a process of its own.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
