"""How much to verify. No MLX, so all of it is tested and replayed without a model."""
