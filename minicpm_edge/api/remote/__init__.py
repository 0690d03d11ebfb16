"""The service, as its clients know it. Nothing here imports MLX."""
