"""The public classes: `Engine`, `Chat` and `Stream`.

They check a request, hand it to a session, and wait for its reply.
"""
