"""Cached contexts on disk. docs/development.md gives the format."""
