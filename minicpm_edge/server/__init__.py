"""The model behind HTTP, over the public API alone."""
