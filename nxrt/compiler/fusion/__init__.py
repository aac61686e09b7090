"""Decides what goes to memory, and fuses everything in between into steps."""
