"""A hub on loopback, for the real huggingface_hub client to talk to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs, self.commits, self.requests = {}, {}, []
        self.status = None  # answer everything with this
        self.cut = None  # hang up in the middle of this file
        self.token = None
        self.page = None  # answer everything with this page
        self.wait = None  # ask downloads to wait this many seconds
        self.xet = None  # the weights are in Xet's storage, which answers with this status, or with `stall` never
        self.stall = None  # stop in the middle of this file
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def publish(self, repo, folder, revision="main", extra=()):
        files = {path.name: path.read_bytes() for path in folder.iterdir()} | dict.fromkeys(extra, b"unwanted")
        commit = hashlib.sha1(repr((repo, revision, sorted(files.items()))).encode()).hexdigest()
        self.refs[repo, revision] = self.refs[repo, commit] = commit
        self.commits[commit] = files
        return commit

    def downloads(self):
        return [path.rpartition("/")[2] for method, path in self.requests if method == "GET" and "/resolve/" in path]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", headers=None, send=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:send])

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append((self.command, path))
        if path == "/xet-token":
            token = {"X-Xet-Cas-Url": hub.url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**33}
            return self.answer(200, json.dumps({"casUrl": hub.url, "accessToken": "t", "exp": 2**33}).encode(), token)
        if "/reconstructions/" in path:
            return hub.closing.wait() if hub.xet == "stall" else self.answer(hub.xet)
        if hub.page:
            return self.answer(200, hub.page)
        if hub.wait and "/resolve/" in path and self.command == "GET":
            return self.answer(429, headers={"RateLimit": f'"resolvers";r=0;t={hub.wait}'})
        if hub.status or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.answer(hub.status or 401)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        if len(parts) < 4 or not any(repo == "/".join(parts[:2]) for repo, _ in hub.refs):
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(("/".join(parts[:2]), parts[3]))
        if not commit:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.answer(
                200, json.dumps({"id": "/".join(parts[:2]), "sha": commit, "siblings": siblings}).encode()
            )
        data = files[parts[4]]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if hub.xet and parts[4].endswith(".safetensors"):
            headers |= {"X-Xet-Hash": "ab" * 32, "X-Xet-Refresh-Route": f"{hub.url}/xet-token"}
        self.answer(200, data, headers, 100 if parts[4] in (hub.cut, hub.stall) else None)
        return hub.closing.wait() if parts[4] == hub.stall and self.command == "GET" else None

    do_HEAD = do_GET
