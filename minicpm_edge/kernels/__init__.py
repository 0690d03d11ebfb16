"""The few operations that a round is made of: MLX's own on a GPU, and ours on a CPU."""

import os

# On an M5 or an NVIDIA card, MLX would otherwise round the inputs of a float32 product to TF32's ten bits.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
