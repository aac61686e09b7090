"""Partitions that run on a GPU."""
