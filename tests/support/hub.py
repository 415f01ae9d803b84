"""A model hub on loopback that serves one folder, and fails when told to."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

MODEL, COMMIT = "acme/tiny", "c0ffee" * 6 + "c0ff"
HANG_UP = 0


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {p.name: p.read_bytes() for p in Path(folder).iterdir() if p.is_file()}
        self.asked = []
        self.fault = lambda path: None
        """Gives the status to fail a request with, alone or with the Hub's error code."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        if (fault := hub.fault(path)) == HANG_UP:
            return None
        if fault:
            return self._refuse(*fault if isinstance(fault, tuple) else (fault, ""))
        if f"/{MODEL}/" not in f"{path}/":
            return self._refuse(404, "RepoNotFound")
        if path.startswith("/api/"):
            return self._reply(200, json.dumps(self._listing(path)).encode())
        if (content := hub.files.get(path.split("/", 5)[-1])) is None:
            return self._refuse(404, "EntryNotFound")
        return self._reply(200, content, ETag=_digest(content))

    do_HEAD = do_GET

    def _listing(self, path):
        files = self.server.files
        if "/tree/" not in path:
            return {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        return [
            {"type": "file", "path": name, "size": len(content), "oid": _digest(content)}
            for name, content in files.items()
        ]

    def _refuse(self, status, code):
        self._reply(status, b"{}", **{"X-Error-Code": code})

    def _reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in (
            headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serving_hub(folder):
    with Hub(folder) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
