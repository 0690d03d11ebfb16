"""The resident process: `serve`, with a socket for its owner. Starting it, stopping it, and what it answers there."""
