"""Token ids in, token ids out. Read reference.py first, and then loop.py."""
