"""An MCP server with no SDK, which says what its JSON file tells it to: python raw_server.py FILE [http]."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

script = json.loads((file := Path(sys.argv[1])).read_text())
initialized, session = False, 0


def answer(message):
    global initialized
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        initialized, about = True, {"name": "raw", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}}
    if not initialized:
        sys.exit("initialize must come first")
    if method == "notifications/cancelled":
        file.with_suffix(".cancelled").touch()
    if method == "tools/list":
        return {"result": {"tools": script["tools"], "nextCursor": "again"}}
    if method == "tools/call":
        return params["arguments"].get("reply", {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}})
    return None


def line(message):
    if reply := answer(message):
        return json.dumps(
            {"jsonrpc": "2.0", "id": message["id"], **json.loads(json.dumps(reply).replace("HALF", "\\ud83d"))}
        )
    return ""


class Handler(BaseHTTPRequestHandler):
    """It forgets its session after each call."""

    def do_POST(self):
        global session
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_known = self.headers.get("mcp-session-id", str(session)) == str(session)
        body = line(message).encode() if is_known else b""
        self.send_response(200 if body else 202 if is_known else 404)
        for name, value in ("content-type", "application/json"), ("mcp-session-id", session):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        session += is_known and message["method"] == "tools/call"


if sys.argv[2:]:
    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
for received in sys.stdin:
    print(line(json.loads(received)), flush=True)
