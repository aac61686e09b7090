"""Builds, loads and runs programs."""
