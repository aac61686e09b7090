"""Compiled (EPContext) models. docs/compiled-models.md describes their format."""
