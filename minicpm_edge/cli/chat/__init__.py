"""The terminal chat: its prompt, slash commands and history."""
