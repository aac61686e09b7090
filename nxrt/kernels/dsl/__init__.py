"""The vector language that kernels are written in: see docs/vector-language.md."""
