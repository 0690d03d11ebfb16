"""One MCP server, over stdio or HTTP, through the official client."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import urlsplit

import pydantic
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.client.stdio import get_default_environment

from minicpm_edge.api.types import problems
from minicpm_edge.errors import ToolError
from minicpm_edge.toolsets.lifeline import Lifeline
from minicpm_edge.toolsets.mcp_file import ServerEntry, expanded
from minicpm_edge.toolsets.mcp_results import result_text
from minicpm_edge.toolsets.mcp_transports import over_http, over_pipes, over_sse
from minicpm_edge.toolsets.servers import SessionLostError, ToolConnection, ToolServer, first_cause

# With no handler, Python would print the client's tracebacks, as for each stray line that a server writes.
for _name in ("mcp", "client"):
    logging.getLogger(_name).addHandler(logging.NullHandler())

# A server does not say when it has stopped a call that was cancelled.
_CANCEL_SECONDS = 1.0


class _Parameters(pydantic.BaseModel):
    type: Literal["object"]
    properties: dict[str, dict[str, Any] | bool] = {}
    required: list[str] = []


class _McpTool(pydantic.BaseModel):
    name: str
    description: str | None = None
    inputSchema: _Parameters


async def _call(client: Client, name: str, arguments: Mapping[str, Any]) -> str:
    try:
        result = await client.call_tool(name, dict(arguments))
    except ConnectionClosedError:
        raise
    except SessionNotFoundError:
        raise SessionLostError("Error: the server has forgotten its session, so the call was not run.") from None
    except MCPError as error:
        data = "" if error.error.data is None else f" {result_text({'structuredContent': error.error.data})}"
        raise ToolError(f"Error: {error.message}{data}") from None
    text = "".join(getattr(part, "text", "") for part in result.content)
    if result.is_error:
        raise ToolError(text if text.startswith("Error") else f"Error: {text or 'the tool gave no reason.'}")
    return text or "The tool ran, and returned nothing."


class McpServer(ToolServer):
    def __init__(self, name: str, entry: ServerEntry, file: Path, timeout: float) -> None:
        super().__init__(name, f"The MCP server {name} of {file}", file, timeout)
        self._entry, self._listed = entry, dict[str, Any]()

    def _note_tool(self, tool: Any) -> bool:
        """Returns whether the tool should be offered."""
        name = str(tool.get("name") if isinstance(tool, dict) else tool)
        try:
            checked = _McpTool.model_validate(tool)
        except pydantic.ValidationError as error:
            self.leave_out(name, f"Its declaration is not valid. {problems(error)}")
            return False
        kept = {"name": name, "description": checked.description, "inputSchema": tool["inputSchema"]}
        if self._entry.offers(name) and self._listed.setdefault(name, kept) != kept:
            self.notices.append(f"{self.name} lists two tools named {name[:200]}. The first is offered.")
        return self._listed.get(name) is kept

    async def _lenient(self, message: Any, send: Any) -> Any:
        """The MCP client would refuse a whole response for one invalid part, so it gets only the valid parts."""
        answer = await send(message)
        if message.method == "tools/list" and isinstance(answer.get("tools"), list):
            tools = [
                {key: tool[key] for key in ("name", "inputSchema")} for tool in answer["tools"] if self._note_tool(tool)
            ]
            return {key: value for key, value in answer.items() if value is not None} | {"tools": tools}
        if message.method == "tools/call" and answer.get("resultType", "complete") == "complete":
            content = [{"type": "text", "text": result_text(answer)}]
            return {"resultType": "complete", "content": content, "isError": bool(answer.get("isError"))}
        return answer

    @asynccontextmanager
    async def _over_stdio(self, entry: ServerEntry, lifeline: Lifeline, log: IO[str]) -> AsyncIterator[Any]:
        """It runs in the file's folder, so that the current one cannot decide what `python -m` or `npx` finds."""
        folder, program = self.file.parent / os.path.expanduser(entry.cwd), os.path.expanduser(entry.command or "")
        if not shutil.which(folder / program if "/" in program else program, path=entry.env.get("PATH")):
            raise ToolError(f"there is no program {entry.command}. Install it, or give its whole path")
        await lifeline.end(0)  # of an earlier try
        pipes = await lifeline.start([program, *entry.args], get_default_environment() | entry.env, log, str(folder))
        async with over_pipes(*pipes) as streams:
            yield streams

    def _ways(self, entry: ServerEntry, lifeline: Lifeline, log: IO[str]) -> list[tuple[Callable[[], Any], str]]:
        """The transports to try, each with the client's mode.

        The old handshake comes first, because some servers exit on any other.
        """
        if not entry.url:
            return [(partial(self._over_stdio, entry, lifeline, log), mode) for mode in ("legacy", "auto")]
        http = [(partial(over_http, entry.url, entry.headers), mode) for mode in ("legacy", "auto")]
        sse = [(partial(over_sse, entry.url, entry.headers), "legacy")]
        is_sse = entry.type == "sse" or (not entry.type and urlsplit(entry.url).path.rstrip("/").endswith("/sse"))
        return [*sse, *http] if is_sse else [*http, *sse]

    async def _client(self, stack: AsyncExitStack, lifeline: Lifeline, log: IO[str]) -> Client:
        entry, failures = expanded(self._entry, self.file), list[Exception]()
        for transport, mode in self._ways(entry, lifeline, log):
            try:
                client = Client(transport(), mode=mode, middleware=[self._lenient], validate_tool_results=False)
                return await stack.enter_async_context(client)
            except Exception as error:
                failures.append(error)
                if isinstance(first_cause(error), ConnectionClosedError) and not entry.url:
                    break
        raise failures[0]

    async def connect(self, stack: AsyncExitStack, lifeline: Lifeline, log: IO[str]) -> ToolConnection:
        client, cursors, self._listed = await self._client(stack, lifeline, log), list[str | None]([None]), {}
        while (cursor := (await client.list_tools(cursor=cursors[-1])).next_cursor or None) not in cursors:
            cursors.append(cursor)
        return ToolConnection(list(self._listed.values()), partial(_call, client))

    async def stop_call(self) -> None:
        """The client has sent the cancel notification."""
        await asyncio.sleep(_CANCEL_SECONDS)
        await self.disconnect()
