"""A Hugging Face Hub on the loopback interface, which serves the folders of a test."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMITS = {"main": "a" * 40, "v1": "b" * 40}


class Hub(ThreadingHTTPServer):
    """Revision R of the model `owner/N` is the folder `root/N/R`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        self.bytes_in_parts = 0
        self.token = None  # if set, every model is gated
        self.requests = 0
        self.refusals = {}  # for a request's number, the status that it gets

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        self.server.requests += 1
        if status := self.server.refusals.get(self.server.requests):
            return self.reply(status, Retry_After=0)
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        _, _, model, action, revision, *file = [*path.split("/", 5), "", "", ""]
        branch = {commit: name for name, commit in COMMITS.items()}.get(
            revision, revision or "main"
        )
        folder = self.server.root / model / branch
        if not folder.parent.is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        if not folder.is_dir():
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action == "resolve":
            return self.send_file(folder, file[0], COMMITS[branch])
        answer = {"id": f"owner/{model}", "sha": COMMITS[branch]}
        if action == "tree":
            files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
            answer = [
                {"type": "file", "path": name, "size": p.stat().st_size, "oid": _digest(p)}
                for name, p in files.items()
            ]
        return self.reply(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def send_file(self, folder, name, commit):
        if self.server.token and self.headers["Authorization"] != f"Bearer {self.server.token}":
            return self.reply(403, X_Error_Code="GatedRepo")
        file = folder / name
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            body = file.read_bytes()[int(part[1]) : int(part[2]) + 1]
            self.server.bytes_in_parts += len(body)
            return self.reply(206, body)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.reply(200, file.read_bytes(), ETag=_digest(file), X_Repo_Commit=commit)


def _digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()
