"""The target, the draft, their shared layers and the KV cache: arrays in, arrays out."""
