"""Everything that is about text and needs no MLX: the tokenizer, prompts, replies and grammars."""
