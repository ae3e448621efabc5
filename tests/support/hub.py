"""Hugging Face, Civitai and a plain web server on loopback.

    with local_hub(monkeypatch, tmp_path) as hub:
        hub.add("owner/name", folder)  # or {"split_files/vae/ae.safetensors": path_or_bytes}
        page = hub.add_civitai(7, 70, {"style.safetensors": path})
        link = hub.add_link("4x.pth", path)

The two sites redirect to a third server for a file's bytes, as the real ones do. Child processes inherit the variables.
"""

import hashlib
import io
import json
import re
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlsplit

COMMIT = "ab" * 20
_CLEARED = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
    *("CIVITAI_API_TOKEN", "CIVITAI_TOKEN"),
)


@dataclass
class Repository:
    files: dict  # each name's bytes, or the Path that has them
    licence: str = "apache-2.0"
    gated: bool = False  # its files need `LocalHub.token`
    private: bool = False  # so does its listing
    commit: str = COMMIT


class Seen(NamedTuple):
    server: str  # "hub", "civitai" or "store"
    path: str
    headers: object


def _is_made_up(content):
    """Whether it is a file of support.made_up_files, whose bytes are made as they are read."""
    return hasattr(content, "sha256")


def _opened(content):
    if isinstance(content, Path):
        return open(content, "rb")
    return content.open() if _is_made_up(content) else io.BytesIO(content)


def _size(content):
    if _is_made_up(content):
        return content.size
    return content.stat().st_size if isinstance(content, Path) else len(content)


@lru_cache(maxsize=256)
def _file_sha256(path, *stamp):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256(content):
    if _is_made_up(content):
        return content.sha256
    if isinstance(content, Path):
        return _file_sha256(content, content.stat().st_mtime_ns, content.stat().st_size)
    return hashlib.sha256(content).hexdigest()


class LocalHub:
    def __init__(self):
        self.repositories, self.models, self.links = {}, {}, {}
        self.token, self.civitai_token = "hf_accepted", "civitai_key"
        self.token_without_access = "hf_stranger"
        self.requests = []
        self.sent = 0  # bytes of files
        self.details = True  # False lists files without sizes and hashes, as mirrors do
        self.tree = True  # whether /tree/ gives them all the same
        self.ranges = True
        self.etags = True
        self.most = None  # the connection breaks after so many bytes of an answer
        self.stall_at = None  # an answer stops at this offset of the file, until `resume` is set
        self.stalled, self.resume = threading.Event(), threading.Event()
        self.spoil = None  # changes each file's bytes on their way
        self.busy = []  # the headers of the 429s with which the two sites answer next
        self._servers = {name: self._serve(name) for name in ("hub", "civitai", "store")}
        self.url, self.civitai_url, self.store_url = (
            f"http://127.0.0.1:{server.server_port}" for server in self._servers.values()
        )

    def add(self, repository, files, **details):
        """`files` is a folder, or each name's bytes or Path. The rest are fields of `Repository`."""
        if isinstance(files, Path):
            files = {path.relative_to(files).as_posix(): path for path in sorted(files.rglob("*")) if path.is_file()}
        self.repositories[repository] = Repository(dict(files), **details)
        return self.repositories[repository]

    def add_civitai(self, model, version, files, name="A model", needs_login=False, **terms):
        """Add the newest version of a model, whose first file is the primary one. It returns the model's page."""
        entry = self.models.setdefault(model, {"name": name, "terms": terms, "versions": {}})
        entry["versions"] = {version: (dict(files), needs_login)} | entry["versions"]
        return f"https://civitai.com/models/{model}/a-model"

    def add_link(self, name, content):
        self.links[name] = content
        return f"{self.store_url}/link/{quote(name)}"

    def fetched(self):
        """The names of the files that the store was asked for, once for each request."""
        paths = (unquote(urlsplit(seen.path).path) for seen in self.requests if seen.server == "store")
        return sorted(re.sub(r"^/(link|(hub|civitai)/[^/]+/[^/]+)/", "", path) for path in paths)

    def environment(self):
        return {"HF_ENDPOINT": self.url, "CIVITAI_ENDPOINT": self.civitai_url, "NO_PROXY": "127.0.0.1"}

    def close(self):
        self.resume.set()
        for server in self._servers.values():
            server.shutdown()
            server.server_close()
            for connection in list(server.connections):
                connection.hang_up()

    def serve_with_tls(self, name, certificate, key):
        """Serve "hub", "civitai" or "store" by HTTPS as well, and return that address."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key)
        server = self._servers[f"{name} with TLS"] = self._serve(name, tls)
        return f"https://127.0.0.1:{server.server_port}"

    def _serve(self, name, tls=None):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        vars(server).update(hub=self, name=name, connections=set(), request_queue_size=128)
        server.handle_error = lambda *arguments: None  # clients hang up on purpose
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server


@contextmanager
def local_hub(monkeypatch, folder):
    """Point this process at a new hub, with no token and with Hugging Face's cache in `folder`. SDNET_HOME stays."""
    hub = LocalHub()
    for name in _CLEARED:
        monkeypatch.delenv(name, raising=False)
    for name, value in (hub.environment() | {"HF_HOME": str(folder / "huggingface")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("sdnet.files.web.PAUSES", (0, 0))
    try:
        yield hub
    finally:
        hub.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self)

    def hang_up(self):
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def do_GET(self):
        self.hub, name = self.server.hub, self.server.name
        self.hub.requests.append(Seen(name, self.path, self.headers))
        self.query = dict(parse_qsl(urlsplit(self.path).query))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if name != "store" and self.hub.busy:
            return self.send(429, self.hub.busy.pop(0))
        return getattr(self, f"as_{name}")([unquote(part) for part in urlsplit(self.path).path.split("/")[1:]])

    def as_hub(self, parts):
        hub = self.hub
        is_api = parts[:2] == ["api", "models"]
        owner, name, verb, revision, *rest = parts[2:] if is_api else parts
        repository = hub.repositories.get(f"{owner}/{name}")
        if self.token not in ("", hub.token, hub.token_without_access):
            return self.send(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if repository is None or (repository.private and self.token != hub.token):
            return self.send(404, {"X-Error-Code": "RepoNotFound"}) if self.token else self.send(401)
        if revision == "missing":
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        is_shut = repository.gated and self.token != hub.token
        if is_api:
            return self.send_listing(repository, verb, is_shut)
        if is_shut:
            return self.send(403 if self.token else 401, {"X-Error-Code": "GatedRepo"})
        if (file := "/".join(rest)) not in repository.files:
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        location = f"{hub.store_url}/hub/{owner}/{name}/{quote(file)}?signature=secret"
        return self.send(302, {"Location": location, "X-Linked-Etag": f'"{sha256(repository.files[file])}"'})

    def send_listing(self, repository, verb, is_shut):
        siblings, tree = [], []
        for name, content in repository.files.items():
            digest, size = "*" * 64 if is_shut else sha256(content), _size(content)
            details = {"size": size, "lfs": {"sha256": digest, "size": size}}
            siblings.append({"rfilename": name} | (details if self.hub.details else {}))
            tree.append({"type": "file", "path": name, "size": size, "lfs": {"oid": digest, "size": size}})
        if verb == "tree":
            start = int(self.query.get("cursor", 0))
            more = {"Link": f'<?cursor={start + 5}>; rel="next"'} if tree[start + 5 :] else {}
            return self.send(200, more, tree[start : start + 5]) if self.hub.tree else self.send(404)
        card = {"license": "other", "license_name": repository.licence} if repository.licence else {}
        about = {"sha": repository.commit, "gated": repository.gated and "auto", "cardData": card}
        return self.send(200, {}, about | {"siblings": siblings})

    def as_civitai(self, parts):
        models, number = self.hub.models, int(parts[-1])
        if parts[:3] == ["api", "v1", "models"] and number in models:
            terms = {"allowNoCredit": True, "allowCommercialUse": ["Image"], "allowDerivatives": True}
            versions = [self.version(number, version) for version in models[number]["versions"]]
            model = {"id": number, "name": models[number]["name"], "modelVersions": versions}
            return self.send(200, {}, model | terms | models[number]["terms"])
        model = next((model for model, entry in models.items() if number in entry["versions"]), None)
        if model is None or parts[1:3] == ["v1", "models"]:
            return self.send(404)
        if parts[1] == "v1":
            return self.send(200, {}, self.version(model, number) | {"modelId": model})
        files, needs_login = models[model]["versions"][number]
        if needs_login and self.query.get("token", self.token) != self.hub.civitai_token:
            return self.send(307, {"Location": f"/login?returnUrl=/model-versions/{number}&reason=download-auth"})
        name = list(files)[int(self.query.get("fileId", 1)) - 1]
        return self.send(307, {"Location": f"{self.hub.store_url}/civitai/{model}/{number}/{quote(name, safe='')}"})

    def version(self, model, number):
        files = [
            {
                "id": index,
                "name": name,
                "type": "Model",
                "sizeKB": _size(content) / 1024,
                "metadata": {"format": "SafeTensor", "fp": "fp16" if index == 1 else "fp32"},
                "hashes": {"SHA256": sha256(content).upper()},
                "primary": index == 1,
                "downloadUrl": f"https://civitai.com/api/download/models/{number}",
            }
            for index, (name, content) in enumerate(self.hub.models[model]["versions"][number][0].items(), 1)
        ]
        return {"id": number, "name": f"v{number}", "files": files}

    def as_store(self, parts):
        match parts:
            case ["hub", owner, name, *rest]:
                content = self.hub.repositories[f"{owner}/{name}"].files["/".join(rest)]
            case ["civitai", model, version, name]:
                content = self.hub.models[int(model)]["versions"][int(version)][0][name]
            case ["link", *rest] if "/".join(rest) in self.hub.links:
                content = self.hub.links["/".join(rest)]
            case _:
                return self.send(404)
        if isinstance(content, dict):  # a link may be given as the headers of its answer
            return self.send(302 if "Location" in content else 200, content)
        return self.send_file(content)

    def send_file(self, content):
        hub, size = self.hub, _size(content)
        headers = {"ETag": f'"{sha256(content)[:32]}"'} if hub.etags else {}
        if hub.spoil:
            content = hub.spoil(content.read_bytes() if isinstance(content, Path) else content)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if hub.ranges else None
        start, stop = (int(asked[1]), min(int(asked[2] or size) + 1, size)) if asked else (0, size)
        if asked and start >= size:
            return self.send(416)
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if asked else {}
        self.send(206 if asked else 200, headers | {"Content-Length": stop - start})
        if hub.most is not None and start + hub.most < stop:
            stop, self.close_connection = start + hub.most, True
        with _opened(content) as file:
            if hub.stall_at is not None and start < hub.stall_at < stop and not hub.resume.is_set():
                self.send_part(file, start, hub.stall_at)
                start = hub.stall_at
                hub.stalled.set()
                hub.resume.wait()
            return self.send_part(file, start, stop)

    def send_part(self, file, start, stop):
        file.seek(start)
        while block := file.read(min(1 << 20, stop - file.tell())):
            with _counting:
                self.hub.sent += len(block)
            self.wfile.write(block)

    def send(self, status, headers=(), answer=None):
        body = b"" if answer is None else json.dumps(answer).encode()
        self.send_response_only(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


_counting = threading.Lock()
