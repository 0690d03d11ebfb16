"""The `mcpServers` file of Claude Desktop, Cursor and LM Studio."""

import os
import re
from pathlib import Path
from typing import Any

import pydantic

from minicpm_edge.api.types import problems
from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.files.text import parse_json, read_text
from minicpm_edge.text.values import map_strings

_SHAPE = 'It should be like {"mcpServers": {"NAME": {"command": "…", "args": []}}}.'
_VARIABLE = re.compile(r"\$\{(?:env:(\w+)|(\w+))\}")


class Entry(pydantic.BaseModel, coerce_numbers_to_str=True):
    """Other apps' keys are passed over. `autoApprove` and `alwaysAllow` are among them: only our user gives leave."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str | None = None
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False


class _File(pydantic.BaseModel):
    servers: dict[str, Entry] = pydantic.Field(validation_alias=pydantic.AliasChoices("mcpServers", "servers"))


def read_mcp_file(file: Path) -> dict[str, Entry]:
    try:
        listed = _File.model_validate(parse_json(read_text(file), file, _SHAPE)).servers
    except pydantic.ValidationError as error:
        raise InputError(f"{file} is not an mcpServers file. {problems(error)} {_SHAPE}") from None
    if not (entries := {name: entry for name, entry in listed.items() if not entry.disabled}):
        raise InputError(f"{file} has no server that is enabled. {_SHAPE}")
    return entries


def expanded(entry: Entry, file: Path) -> Entry:
    """With `${env:NAME}`, `${userHome}` and `${workspaceFolder}` filled in; and `${NAME}` where that is set."""
    workspace = file.parent.parent if file.parent.name in (".cursor", ".vscode") else file.parent
    known = {**os.environ, "userHome": str(Path.home()), "workspaceFolder": str(workspace)}

    def value(found: re.Match[str]) -> str:
        if found[1] and found[1] not in os.environ:
            raise ToolError(f"it needs the environment variable {found[1]}. Set it")
        return known.get(found[1] or found[2], found[0])

    filled: Any = map_strings(entry.model_dump(), lambda text: _VARIABLE.sub(value, text))
    return Entry(**filled)
