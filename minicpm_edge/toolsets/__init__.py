"""Tools that run in other processes: the functions of a Python file, and MCP servers."""
