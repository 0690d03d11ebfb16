"""The `mcpServers` file of Claude Desktop, Cursor and LM Studio, with the keys that other apps add."""

import io
import json
import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import dotenv
import pydantic
import pyjson5

from minicpm_edge.api.types import problems
from minicpm_edge.errors import InputError, ToolError
from minicpm_edge.files.text import read_text
from minicpm_edge.text.values import map_strings

_SHAPE = 'It should be like {"mcpServers": {"NAME": {"command": "…", "args": []}}}.'
_VARIABLE = re.compile(r"\$\{(?:(env|input):)?([\w.-]+)(?::-([^}]*))?\}")
# We ignore labels, and other apps' permissions. Only our own user can let a tool run without asking.
_PASSED_OVER = {"name", "title", "description", "icon", "version", "autoApprove", "alwaysAllow", "trust"}
# Beside the servers, a file may hold all of an app's settings. These may be meant to restrict the servers.
_RESTRICTS = re.compile(r"disable|enabled|exclude|deny|denied|allow|block|sandbox|^mcp$", re.IGNORECASE)


def _named(*names: str, default: Any = None) -> Any:
    return pydantic.Field(default, validation_alias=pydantic.AliasChoices(*names))


class ServerEntry(pydantic.BaseModel, coerce_numbers_to_str=True, extra="allow"):
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = _named("env", "environment", default={})
    env_file: str | None = _named("env_file", "envFile")
    cwd: str = "."
    url: str | None = _named("url", "serverUrl", "httpUrl")
    headers: dict[str, str] = {}
    type: str | None = _named("type", "transport", "transportType")
    disabled: bool = False
    enabled: bool = _named("enabled", "isActive", default=True)
    disabled_tools: list[str] = _named("disabled_tools", "disabledTools", "excludeTools", default=[])
    enabled_tools: list[str] = _named("enabled_tools", "enabledTools", "includeTools", "allowedTools", default=["*"])

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        entry = {key: value for key, value in given.items() if value is not None}
        if isinstance(command := entry.get("command"), list) and command and isinstance(entry.get("args", []), list):
            entry |= {"command": command[0], "args": [*command[1:], *entry.get("args", [])]}
        for key in entry.keys() & {"env", "environment", "headers"}:
            if isinstance(values := entry[key], dict):
                entry[key] = {
                    k: json.dumps(v) if isinstance(v, bool) else v for k, v in values.items() if v is not None
                }
        return entry

    def offers(self, tool: str) -> bool:
        off, on = (any(fnmatchcase(tool, own) for own in names) for names in (self.disabled_tools, self.enabled_tools))
        return on and not off


def _servers_in(file: Path) -> tuple[dict[str, Any], list[str]]:
    """The file's servers, and its other keys that may be meant to restrict them."""
    text = read_text(file)
    try:
        whole = pyjson5.loads(text)
    except pyjson5.Json5Exception as cause:
        # The parser counts characters, but an editor shows lines.
        why = re.sub(r"near (\d+)", lambda at: f"on line {1 + text.count(chr(10), 0, int(at[1]))}", cause.message or "")
        raise InputError(f"{file} is not valid JSON ({why}). {_SHAPE}") from None
    listed = whole.get("mcpServers") or whole.get("servers") if isinstance(whole, dict) else None
    if not (listed and isinstance(listed, dict)):
        raise InputError(f"{file} lists no servers. {_SHAPE}")
    return listed, [key for key, value in whole.items() if value and _RESTRICTS.search(key)]


def read_mcp_file(file: Path) -> tuple[dict[str, ServerEntry], list[str]]:
    """The servers to start, and a notice for each setting in the file that we do not follow."""
    listed, others = _servers_in(file)
    entries, invalid = dict[str, ServerEntry](), dict[str, str]()
    notices = [f"{file} has {', '.join(others)}, which we do not follow."] if others else []
    for name, given in listed.items():
        try:
            entry = ServerEntry.model_validate(given)
        except pydantic.ValidationError as error:
            invalid[name] = problems(error)
            continue
        if entry.enabled and not entry.disabled:
            if entry.command or entry.url:
                entries[name] = entry
                notices += _not_followed(entry, f"The MCP server {name} of {file}")
            else:
                invalid[name] = 'It has no "command" or "url".'
    if len(invalid) == len(listed):
        raise InputError(f"{file} has no valid server. {' '.join(map(': '.join, invalid.items()))} {_SHAPE}")
    notices += [f"The MCP server {name} of {file} is left out. {why}" for name, why in invalid.items()]
    return entries, notices + ([] if entries else [f"{file} has no server that is enabled."])


def _not_followed(entry: ServerEntry, title: str) -> list[str]:
    keys = [key for key in entry.model_extra or () if key not in _PASSED_OVER and not key.startswith(("_", "$", "//"))]
    named = {
        found[0] for found in _VARIABLE.finditer(entry.model_dump_json()) if not (found[1] or found[3] is not None)
    }
    unset = sorted(literal for literal in named if literal[2:-1] not in _variables(Path()))
    return [
        *([f"{title} has {', '.join(keys)}, which we do not follow."] if keys else []),
        *([f"{title} gets {', '.join(unset)} as written, since no such variable is set."] if unset else []),
    ]


def _variables(file: Path) -> dict[str, str]:
    workspace = file.parent.parent if file.parent.name in (".cursor", ".vscode") else file.parent
    ours = {"userHome": str(Path.home()), "workspaceFolder": str(workspace), "workspaceFolderBasename": workspace.name}
    return {**os.environ, **ours, "pathSeparator": os.sep}


def expanded(entry: ServerEntry, file: Path) -> ServerEntry:
    """With its variables filled in, and its `envFile` read. A plain `${NAME}` that is unset may be for a shell."""
    known = _variables(file)

    def value(found: re.Match[str]) -> str:
        source, name, default = found.groups()
        if source == "input":
            raise ToolError(f"it needs {found[0]}, which we cannot ask for. Write ${{env:NAME}} in its place")
        if default is not None:
            return known.get(name) or default
        if source and name not in known:
            raise ToolError(f"it needs the environment variable {name}. Set it")
        return known.get(name, found[0])

    fields = entry.model_dump(exclude=set(entry.model_extra or ()))
    entry = ServerEntry.model_validate(map_strings(fields, lambda text: _VARIABLE.sub(value, text)))
    if entry.env_file:
        text = read_text(file.parent / os.path.expanduser(entry.env_file))
        entry.env = {
            k: v for k, v in dotenv.dotenv_values(stream=io.StringIO(text)).items() if v is not None
        } | entry.env
    return entry
