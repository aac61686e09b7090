"""Builds and caches machine code for GPUs."""
