"""Searches for single ops on which nxrt is slower than ORT, or differs from it."""
