"""Other programs' formats (GGUF, AWQ, GPTQ), read for conversion."""
