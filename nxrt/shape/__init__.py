"""Symbolic shapes: sizes as expressions, guards on them, and the shape rules that ops share."""
