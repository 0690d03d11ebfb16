"""The converters by their names from a checkout."""
