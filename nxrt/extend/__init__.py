"""Ops that users bring: Python functions and native plugins."""
