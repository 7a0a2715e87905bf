"""A hub on loopback, which the real client talks to. It records what it sends."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub:
    def __init__(self):
        self.commits = {}  # for each repository: each commit's files, the newest last
        self.whole_downloads = []  # the names of the files that were sent whole
        self.failing = set()  # the names of the files whose whole download is refused
        self.is_gated = False
        self.ranges_to_refuse = 0  # the next requests for part of a file get a 429
        handler = type("Handler", (Handler,), {"hub": self})
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repository, folder):
        """Make a folder's files the repository's newest commit, and return its hash."""
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commits = self.commits.setdefault(repository, {})
        commit = sha1(f"{repository} {len(commits)}".encode())
        commits[commit] = files
        return commit

    def close(self):
        self.server.shutdown()
        self.server.server_close()


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, path)
        if not match or match[1] not in self.hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        repository, route, revision, name = match.groups()
        commits = self.hub.commits[repository]
        commit = list(commits)[-1] if revision in (None, "main") else revision
        if commit not in commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = commits[commit]
        if route == "resolve":
            return self.send_file(commit, name, files.get(name))
        if route == "tree":
            body = [
                {"type": "file", "path": name, "size": len(content), "oid": sha1(content)}
                for name, content in files.items()
            ]
        else:
            body = {"id": repository, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, content):
        if self.hub.is_gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{sha1(content)}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            if self.hub.ranges_to_refuse:
                self.hub.ranges_to_refuse -= 1
                return self.reply(429)
            return self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            if name in self.hub.failing:
                return self.reply(400)
            self.hub.whole_downloads.append(name)
        return self.reply(200, content, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
