"""Offline converters, run from a checkout: `python -m convert.target` and `python -m convert.draft`."""
