"""mlx-dspark and mlx-vlm, in an environment and processes of their own."""
