"""One file for each format that weights come in."""
