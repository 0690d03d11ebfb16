"""The process that runs a file's functions. It sends their declarations, and then a line of JSON for each call."""

import asyncio
import inspect
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from minicpm_edge.api.results import error_text, result_text
from minicpm_edge.api.tools import FunctionTool
from minicpm_edge.errors import InputError


class _Stop(KeyboardInterrupt):
    """Like KeyboardInterrupt, it runs `finally` blocks and is not caught by `except Exception`."""


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise _Stop


def _public_functions(file: Path) -> dict[str, FunctionTool]:
    """The public functions that the file defines, or those in its `__all__` if it has one."""
    module = ModuleType("__functions__")
    module.__file__, sys.modules[module.__name__], sys.argv = str(file), module, [str(file)]
    sys.path.insert(0, str(file.parent))
    # Not exec_module, which would write bytecode beside the user's file.
    exec(SourceFileLoader(module.__name__, str(file)).source_to_code(file.read_bytes(), file), vars(module))
    own = [n for n, v in vars(module).items() if n[0] != "_" and getattr(v, "__module__", None) == module.__name__]
    tools = {}
    for name in getattr(module, "__all__", own):
        if inspect.isroutine(function := getattr(module, name)):
            tools[name] = FunctionTool(function, name)
    if not tools:
        raise InputError("it defines no public function. Add one whose name does not start with _")
    return tools


def _why(error: BaseException, file: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return (
        str(error) if isinstance(error, InputError) else error_text(error) + "".join(f" (line {n})" for n in lines[-1:])
    )


async def _awaited(result: Any) -> Any:
    return await result


def _serve(file: Path, calls: IO[str], answers: IO[str]) -> None:
    def send(**message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    try:
        tools = _public_functions(file)
    except BaseException as error:
        send(error=_why(error, file))
        return
    send(result=[tool.declaration for tool in tools.values()])
    with asyncio.Runner() as runner:
        for name, arguments in map(json.loads, calls):
            try:
                result = tools[name].run(arguments)
                send(result=result_text(runner.run(_awaited(result)) if inspect.isawaitable(result) else result))
            except _Stop:
                raise
            except BaseException as error:  # sys.exit too
                send(error=error_text(error))


def main() -> None:
    """What a function reads or prints stays out of the pipes."""
    signal.signal(signal.SIGTERM, _stop)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The app's thread may have blocked some.
    with suppress(_Stop), open(os.dup(0)) as calls, open(os.dup(1), "w") as answers:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        _serve(Path(sys.argv[1]), calls, answers)


if __name__ == "__main__":
    main()
