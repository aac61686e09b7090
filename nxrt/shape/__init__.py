"""Symbolic sizes and the rules on them. Knows neither ORT nor Numba."""
