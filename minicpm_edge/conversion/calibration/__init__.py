"""Rounding that keeps a model's outputs, and not its weights, near the source's."""
