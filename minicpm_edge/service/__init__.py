"""The background service, which is `serve` with a socket for its owner: how it starts, how it stops, and what it
answers.
"""
