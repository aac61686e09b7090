"""Matrix products on the CPU: operand types, packing and blocking."""
