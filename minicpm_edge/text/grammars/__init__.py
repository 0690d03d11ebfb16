"""What constrains a reply, as grammars for llguidance. It does the matching; this only says what to match."""
