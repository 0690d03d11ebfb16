"""Offline converters, run from a checkout: `python -m convert.target` and `python -m convert.draft`."""

import minicpm_edge  # noqa: F401  (it loads the BLAS, which must come before any import of MLX)
