"""Warm contexts on disk. docs/prompt-cache.md gives the format."""
