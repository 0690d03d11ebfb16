"""One file a dialect. Each translates to and from the API, and decodes nothing itself."""
