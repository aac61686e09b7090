"""Writes fused loop nests as Python source for the CPU."""
