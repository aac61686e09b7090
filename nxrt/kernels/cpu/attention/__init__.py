"""Attention, and the caches and packed batches that it reads."""
