"""Files that name tools, as a list that a chat takes."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.options import TOOLING, Name

if TYPE_CHECKING:
    from minicpm_edge.toolsets.servers import ServedTool, ToolServer


class Toolset(list["ServedTool"]):
    """Its servers run until it is closed, or this process ends. `notices` names those that did not start."""

    def __init__(self, servers: Sequence["ToolServer"] = (), notices: Iterable[str] = ()) -> None:
        super().__init__(tool for server in servers for tool in server.tools)
        self._servers, self.notices = servers, list(notices)
        uses = Counter(tool.name for tool in self)
        for tool in self:
            tool.name = f"{tool.server}_{tool.name}" if uses[tool.name] > 1 else tool.name

    def close(self) -> None:
        for closing in [server.close() for server in self._servers]:
            closing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _paths(given: Name | Iterable[Name]) -> list[Path]:
    names = [given] if isinstance(given, str | os.PathLike) else given
    return list(dict.fromkeys(Path(os.path.abspath(os.path.expanduser(name))) for name in names))


def _mcp_servers(file: Path, timeout: float) -> list["ToolServer"]:
    try:
        from minicpm_edge.toolsets.mcp_server import McpServer
    except ImportError as cause:
        raise InputError(
            f"{file} needs the mcp package ({cause}). Install minicpm-edge with that extra: `pip install '.[mcp]'`."
        ) from None
    from minicpm_edge.toolsets.mcp_file import read_mcp_file

    return [McpServer(name, entry, file, timeout) for name, entry in read_mcp_file(file).items()]


def load_tools(
    *, mcp: Name | Iterable[Name] = (), functions: Name | Iterable[Name] = (), timeout: float = 60.0
) -> Toolset:
    """Start the servers of `mcpServers` files, and a process for each file of functions. `timeout` is for one call."""
    from minicpm_edge.toolsets.functions import FunctionsServer

    timeout = TOOLING["tool_timeout"].rule.check("timeout", timeout)
    own: list[ToolServer] = [FunctionsServer(file, timeout) for file in _paths(functions)]
    servers = own + [server for file in _paths(mcp) for server in _mcp_servers(file, timeout)]
    try:
        starts = {server: server.start() for server in servers}
        failures = {server: str(error) for server, start in starts.items() if (error := start.exception())}
        # One server of many may be out of order, and the others are still worth having.
        if failures and (len(failures) == len(servers) or failures.keys() & own):
            raise ToolError(" ".join(failures.values()))
    except BaseException:
        Toolset(servers).close()
        raise
    return Toolset(servers, [*failures.values(), *(notice for server in servers for notice in server.notices)])
