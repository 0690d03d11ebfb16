"""Tokenizer, chat template, and the splitting of replies. No MLX."""
