"""mlx-dspark, in an environment and a process of its own."""
