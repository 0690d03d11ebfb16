"""Comparisons with peers, the round audit and replay. Run from a checkout; docs/development.md has the commands."""

import minicpm_edge  # noqa: F401  (it loads the BLAS, which must come before any import of MLX)
