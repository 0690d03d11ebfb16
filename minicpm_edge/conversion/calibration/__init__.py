"""Quantization that keeps a model's outputs close to the source's, and not each weight close to the source's."""
