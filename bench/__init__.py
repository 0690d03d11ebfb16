"""Comparisons with peers, the round audit and replay. Run from a checkout; docs/benchmarks.md has the commands."""
