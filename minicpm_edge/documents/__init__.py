"""A file or a folder as text. A format's libraries are imported only when such a file is read."""
