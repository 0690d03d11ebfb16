"""The `minicpm-edge` command: one file a command, and the rendering."""
