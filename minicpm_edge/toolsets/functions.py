"""A file's functions, in a process of their own: there one can hang, print or crash, and the chat goes on."""

import json
import os
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import IO, Any

from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.files.text import read_bytes
from minicpm_edge.toolsets.lifeline import Lifeline
from minicpm_edge.toolsets.servers import ToolConnection, ToolServer

# -P keeps the current folder off the import path.
_WORKER = (sys.executable, "-P", "-m", "minicpm_edge.toolsets.worker")


class FunctionsServer(ToolServer):
    def __init__(self, file: Path, timeout: float) -> None:
        if getattr(sys, "frozen", False):
            raise InputError(f"A bundled app has no Python to run {file} with. Pass the functions themselves as tools.")
        read_bytes(file)
        super().__init__(file.stem, str(file), file, timeout)

    async def connect(self, stack: AsyncExitStack, lifeline: Lifeline, log: IO[str]) -> ToolConnection:
        answers, calls = await lifeline.start([*_WORKER, str(self.file)], os.environ, log)

        async def answer() -> Any:
            if not (line := await answers.readline()):
                raise EOFError("its process died")
            if "error" in (message := json.loads(line)):
                raise ToolError(message["error"])
            return message["result"]

        async def call(name: str, arguments: Mapping[str, Any]) -> str:
            calls.write(json.dumps([name, arguments]).encode() + b"\n")
            return str(await answer())

        return ToolConnection(await answer(), call)

    async def stop_call(self) -> None:
        """SIGTERM raises an exception in the function."""
        await self.disconnect(patience=0)
