"""`run --each`: an answer for every line or row."""
