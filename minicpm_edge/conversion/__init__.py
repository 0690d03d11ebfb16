"""From any source to a folder that loads: quantize, write whole or not at all, report."""
