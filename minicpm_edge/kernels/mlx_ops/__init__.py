"""The kernels as MLX's own operations. A Mac runs these, and in float32 they are the reference for our CPU kernels."""
