"""An MCP server that misbehaves on request: python awkward_server.py [PORT TRANSPORT]."""

import os
import subprocess
import sys
import time

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("awkward")


@server.tool(annotations=ToolAnnotations(read_only_hint=True, destructive_hint=False))
def act(how: str, ctx: Context):
    if how == "hang":
        time.sleep(600)
    if how == "die":
        print("out of cheese", file=sys.stderr, flush=True)
        os._exit(3)
    if how == "fail":
        raise ValueError
    if how == "picture":
        return ["A cat.", Image(data=b"\0" * 3000, format="png")]
    if how == "key":
        return ctx.request_context.request.headers["x-key"]
    if how == "family":
        return f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}"
    return f"{os.getcwd()} {os.environ.get('GIVEN')} {os.environ.get('SECRET')}"


if sys.argv[1:]:
    server.run(sys.argv[2], port=int(sys.argv[1]))
else:
    print("a banner, which is no JSON", flush=True)
    server.run()
