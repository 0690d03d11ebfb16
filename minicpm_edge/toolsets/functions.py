"""A file's functions, in a process of their own: there one can hang, print or crash, and the chat goes on."""

import asyncio
import json
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import IO, Any

from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.files.text import MAX_JSON_BYTES, read_bytes
from minicpm_edge.toolsets.lifeline import Lifeline
from minicpm_edge.toolsets.servers import Connection, ToolServer

# -P keeps the current folder off the import path.
_WORKER = (sys.executable, "-P", "-m", "minicpm_edge.toolsets.worker")


class FunctionsServer(ToolServer):
    def __init__(self, file: Path, timeout: float) -> None:
        if getattr(sys, "frozen", False):
            raise InputError(f"A bundled app has no Python to run {file} with. Pass the functions themselves as tools.")
        read_bytes(file)
        super().__init__(file.stem, str(file), timeout)
        self._file = file

    async def connect(self, stack: AsyncExitStack, lifeline: Lifeline, log: IO[str]) -> Connection:
        async def answer() -> Any:
            assert child.stdout
            if not (line := await child.stdout.readline()):
                raise EOFError("its process died")
            if "error" in (message := json.loads(line)):
                raise ToolError(message["error"])
            return message["result"]

        async def call(name: str, arguments: Mapping[str, Any]) -> str:
            assert child.stdin
            child.stdin.write(json.dumps([name, arguments]).encode() + b"\n")
            return str(await answer())

        async def leave() -> None:
            """It gets a moment to flush its files."""
            assert child.stdin
            child.stdin.close()
            await asyncio.wait([ended := asyncio.create_task(child.wait())], timeout=1)
            lifeline.cut()
            await asyncio.wait([ended], timeout=1)

        with lifeline.tying([*_WORKER, str(self._file)]) as command:
            pipe = asyncio.subprocess.PIPE
            child = await asyncio.create_subprocess_exec(
                *command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True, limit=MAX_JSON_BYTES
            )
            stack.push_async_callback(leave)
            return Connection(await answer(), call)
