"""One module for each format. Its `read` takes a `File`, and returns the text that a person would see."""
