"""One MCP server, over stdio or HTTP, through the official client."""

import json
import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from minicpm_edge.errors import ToolError
from minicpm_edge.toolsets.lifeline import Lifeline
from minicpm_edge.toolsets.mcp_file import Entry, expanded
from minicpm_edge.toolsets.servers import Connection, ToolServer

# With no handler, Python would print the client's tracebacks, as for each stray line that a server writes.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())


def _as_text(part: Any) -> str:
    part = part.resource if isinstance(part, types.EmbeddedResource) else part
    if isinstance(part, types.TextContent | types.TextResourceContents):
        return part.text
    if isinstance(part, types.ResourceLink):
        return f"[A link to {part.name}: {part.uri}]"
    encoded = part.blob if isinstance(part, types.BlobResourceContents) else part.data
    return f"[{len(encoded.rstrip('=')) * 3 // 4:,} bytes of {part.mime_type or 'binary data'}, which cannot be shown]"


async def _call(client: Client, name: str, arguments: Mapping[str, Any]) -> str:
    try:
        result = await client.call_tool(name, dict(arguments))
    except MCPError as error:
        if error.code == types.CONNECTION_CLOSED:
            raise
        raise ToolError(f"Error: {error.message}") from None
    text = "\n".join(map(_as_text, result.content))
    if not text and result.structured_content is not None:
        text = json.dumps(result.structured_content, ensure_ascii=False)
    if result.is_error:
        raise ToolError(text if text.startswith("Error") else f"Error: {text or 'the tool gave no reason.'}")
    return text or "The tool ran, and returned nothing."


class McpServer(ToolServer):
    def __init__(self, name: str, entry: Entry, file: Path, timeout: float) -> None:
        super().__init__("_".join(name.split()), f"The MCP server {name} of {file}", timeout)
        self._entry, self._file = entry, file

    def _child(self, entry: Entry, lifeline: Lifeline, starting: ExitStack) -> StdioServerParameters:
        """It runs in the file's folder, so that the current one cannot decide what `python -m` or `npx` finds."""
        if not entry.command:
            raise ToolError('it has no "command" or "url". Add one')
        folder, program = self._file.parent / os.path.expanduser(entry.cwd), os.path.expanduser(entry.command)
        if not shutil.which(folder / program if "/" in program else program, path=entry.env.get("PATH")):
            raise ToolError(f"there is no program {entry.command}. Install it, or give its whole path")
        shell, *arguments = starting.enter_context(lifeline.tying([program, *entry.args]))
        return StdioServerParameters(command=shell, args=arguments, env=entry.env, cwd=folder)

    async def connect(self, stack: AsyncExitStack, lifeline: Lifeline, log: IO[str]) -> Connection:
        entry = expanded(self._entry, self._file)
        with ExitStack() as starting:
            transport: Any
            if not entry.url:
                transport = stdio_client(self._child(entry, lifeline, starting), log)  # type: ignore[arg-type]
            elif entry.type == "sse" or (not entry.type and entry.url.rstrip("/").endswith("/sse")):
                transport = sse_client(entry.url, entry.headers)
            else:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=entry.headers, timeout=None))
                transport = streamable_http_client(entry.url, http_client=http)
            client = await stack.enter_async_context(Client(transport, validate_tool_results=False))
        listed = [page := await client.list_tools()]
        while page.next_cursor:
            listed.append(page := await client.list_tools(cursor=page.next_cursor))
        return Connection([tool for page in listed for tool in page.tools], partial(_call, client))
