"""From the token ids of a reply to its answer, its reasoning and its tool calls."""
