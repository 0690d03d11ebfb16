"""Chat with an MCP server's tools, and ask before each call: python chat_with_files.py MCP.json [MODEL]."""

import sys
from contextlib import suppress

from minicpm_edge import Engine, Notice, Text, ToolCall, ToolResult, load_tools

WANTED = {"list_directory", "read_text_file", "write_file"}  # A small model does best with few.


def approve(call: ToolCall) -> bool:
    return input(f"\nRun {call.name} {call.arguments!r}? [y/N] ") == "y"


with load_tools(mcp=sys.argv[1]) as tools, Engine.load(sys.argv[2] if len(sys.argv) > 2 else "8bit") as engine:
    chat = engine.chat(
        tools=[tool for tool in tools if tool.own_name in WANTED], approve=approve, tool_result_tokens=4000
    )
    with suppress(EOFError):
        while question := input("\n>>> "):
            for event in chat.stream(question):
                if isinstance(event, Text | Notice):
                    print(event.text, end="", flush=True)
                elif isinstance(event, ToolResult):
                    print(f"({event.status}) {event.text[:200]!r}")
