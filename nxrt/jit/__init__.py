"""Builds a kernel's machine code, caches it on disk, and links it into the process."""
