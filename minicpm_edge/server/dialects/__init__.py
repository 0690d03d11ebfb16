"""One file for each HTTP API, or dialect. Each translates requests and replies to and from our own API."""
