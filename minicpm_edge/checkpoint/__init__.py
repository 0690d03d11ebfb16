"""A name or path, to a complete local folder, to checked configs and weights. The only network code."""
