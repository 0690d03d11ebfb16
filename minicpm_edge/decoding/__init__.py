"""Token ids in, token ids out: a sequence, a pass over several of them, and verifying."""
