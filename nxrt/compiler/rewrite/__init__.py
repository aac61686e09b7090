"""Passes from primitives to primitives that serve every device."""
