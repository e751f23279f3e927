"""A model hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTES = (
    r"/api/models/(?P<name>[^/]+/[^/]+)/(?P<kind>tree|revision)/(?P<revision>[^/]+)",
    r"/api/models/(?P<name>[^/]+/[^/]+)",
    r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)",
)


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.revisions, self.downloads = f"http://127.0.0.1:{self.server_port}", {}, []

    def publish(self, name, folder, branch="main"):
        """Returns the commit."""
        files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[name, branch] = self.revisions[name, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        matches = (re.fullmatch(route, unquote(urlsplit(self.path).path)) for route in _ROUTES)
        asked = next((match.groupdict() for match in matches if match), {})
        commit, files = self.server.revisions.get((asked.get("name"), asked.get("revision", "main")), (None, {}))
        if commit is None:
            return self._send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if name := asked.get("file"):
            if name not in files:
                return self._send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self._send(206, files[name][int(span[1]) : int(span[2]) + 1], {})
            self.server.downloads += [name] * (self.command == "GET")
            return self._send(200, files[name], {"X-Repo-Commit": commit, "ETag": _oid(files[name])})
        tree = [{"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()]
        info = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        self._send(200, json.dumps(tree if asked.get("kind") == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()


def in_modelscopes_cache(folders, cache, monkeypatch):
    """Has every hub name mean ModelScope, whose client then finds these models in its cache, offline."""
    from huggingface_hub import constants

    for name, folder in folders.items():
        shutil.copytree(folder, cache / "models" / name.replace("/", "--") / "snapshots" / "master")
    monkeypatch.setenv("MODELSCOPE_CACHE", str(cache))
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
