"""A stand-in for the Hugging Face Hub: its API, its LFS server and the storage behind that."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_aTokenOfTheStandIn"
REPO = r"([^/]+/[^/]+)"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(name):
    return name.endswith((".safetensors", ".gguf", ".parquet"))


def refusal(status, code="", message="Refused"):
    return status, {"error": message}, {"X-Error-Code": code, "X-Error-Message": message}


class Refused(Exception):
    pass


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    card: dict = field(default_factory=dict)
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    def commit(self, files, branch="main"):
        sha = blob_id(repr((len(self.commits), files)).encode())
        self.commits[sha], self.refs[branch] = files, sha
        return sha

    @property
    def files(self):
        return self.commits[self.refs["main"]]


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def has_token(self):
        return self.headers.get("authorization") == f"Bearer {TOKEN}"


class Hub:
    def __init__(self):
        self.repos, self.objects, self.parts, self.requests = {}, {}, {}, []
        # Above this size an upload goes in parts.
        self.chunk = 1 << 30
        # Given a request, it may answer instead.
        self.fault = lambda request: None
        # Downloads of large files break off after this many bytes.
        self.cut = None
        # The storage is another origin, which the token must not reach.
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()

    def publish(self, name, files, kind="models", **options):
        repo = self.repos[kind, name] = Repo(**options)
        repo.commit(files)
        return repo

    def seen(self, method, part=""):
        return [request for request in self.requests if request.method == method and part in request.path]

    def answer(self, request):
        self.requests.append(request)
        if answer := self.fault(request):
            return answer
        for pattern, route in {
            rf"GET /api/(models|datasets)/{REPO}(?:/revision/([^/]+))?": self.info,
            rf"GET /api/(models|datasets)/{REPO}/tree/([^/]+)(?:/(.+))?": self.tree,
            rf"(?:GET|HEAD) /(datasets/)?{REPO}/resolve/([^/]+)/(.+)": self.resolve,
            r"(?:GET|HEAD) /storage/(\w+)": lambda request, oid: self.content(
                request, self.objects[oid], self.cut
            ),
            r"POST /api/repos/create": self.create,
            r"POST /api/validate-yaml": lambda _: (200, {"errors": [], "warnings": []}, {}),
            rf"POST /api/models/{REPO}/preupload/([^/]+)": self.preupload,
            rf"POST /{REPO}\.git/info/lfs/objects/batch": self.batch,
            r"PUT /storage/(\w+)(?:/(\d+))?": self.put,
            r"POST /api/complete_multipart": self.complete,
            r"POST /lfs/verify": self.verify,
            rf"POST /api/models/{REPO}/commit/([^/]+)": self.commit,
        }.items():
            if found := re.fullmatch(pattern, f"{request.method} {request.path}"):
                try:
                    return route(request, *(part and unquote(part) for part in found.groups()))
                except Refused as error:
                    return refusal(*error.args)
        return refusal(404)

    def find(self, request, kind, name, revision="main", writes=False):
        repo = self.repos.get((kind, name))
        if not repo or (repo.private or writes) and not request.has_token:
            raise Refused(404 if request.has_token else 401, "RepoNotFound", "Repository not found")
        sha = repo.refs.get(revision, revision)
        if sha not in repo.commits:
            raise Refused(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        return repo, sha

    def info(self, request, kind, name, revision):
        repo, sha = self.find(request, kind, name, revision or "main")
        siblings = [{"rfilename": path} for path in repo.commits[sha]]
        return (
            200,
            {"id": name, "sha": sha, "private": repo.private, "siblings": siblings, "cardData": repo.card},
            {},
        )

    def tree(self, request, kind, name, revision, folder):
        repo, sha = self.find(request, kind, name, revision)
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
            | (
                {"lfs": {"oid": sha256(data), "size": len(data), "pointerSize": 130}}
                if is_large(path)
                else {}
            )
            for path, data in repo.commits[sha].items()
            if path.startswith(folder or "")
        ]
        return 200, entries, {}

    def resolve(self, request, is_dataset, name, revision, path):
        repo, sha = self.find(request, "datasets" if is_dataset else "models", name, revision)
        if repo.gated and not request.has_token:
            raise Refused(401, "GatedRepo", f"Access to model {name} is restricted.")
        if (data := repo.commits[sha].get(path)) is None:
            status, body, headers = refusal(404, "EntryNotFound", "Entry not found")
            return status, body, headers | {"X-Repo-Commit": sha}
        if is_large(path):
            oid = sha256(data)
            self.objects.setdefault(oid, data)
            linked = {"X-Linked-Etag": f'"{oid}"', "X-Linked-Size": len(data), "X-Repo-Commit": sha}
            return 302, b"", linked | {"Location": f"{self.storage}/storage/{oid}"}
        status, body, headers = self.content(request, data)
        return status, body, headers | {"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": sha}

    def content(self, request, data, cut=None):
        asked = re.fullmatch(r"bytes=(\d+)-", request.headers.get("range", ""))
        start = int(asked[1]) if asked else 0
        headers = {"Content-Length": len(data) - start, "Accept-Ranges": "bytes"}
        if asked:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return 206 if asked else 200, data[start:][:cut], headers

    def create(self, request):
        if not request.has_token:
            raise Refused(401, "", f"Invalid credentials: {request.headers.get('authorization')}")
        asked = request.json
        name = f"{asked['organization']}/{asked['name']}"
        created = {"url": f"{self.url}/{name}"}
        if ("models", name) in self.repos:
            return 409, created | {"error": "You already created this model repo"}, {}
        private = bool(asked.get("private")) or asked.get("visibility") == "private"
        self.publish(name, {".gitattributes": b"*.safetensors filter=lfs\n"}, private=private)
        return 200, created, {}

    def preupload(self, request, name, revision):
        self.find(request, "models", name, revision, writes=True)
        files = [
            {
                "path": file["path"],
                "uploadMode": "lfs" if is_large(file["path"]) else "regular",
                "shouldIgnore": False,
            }
            for file in request.json["files"]
        ]
        return 200, {"files": files}, {}

    def batch(self, request, name):
        self.find(request, "models", name, writes=True)

        def instruct(oid, size):
            if oid in self.objects:
                return {"oid": oid, "size": size}
            upload = {"href": f"{self.storage}/storage/{oid}"}
            if size > self.chunk and "multipart" in request.json["transfers"]:
                parts = {f"{n + 1:05}": f"{upload['href']}/{n + 1}" for n in range(-(-size // self.chunk))}
                upload = {
                    "href": f"{self.url}/api/complete_multipart",
                    "header": {"chunk_size": str(self.chunk)} | parts,
                }
            actions = {"upload": upload, "verify": {"href": f"{self.url}/lfs/verify"}}
            return {"oid": oid, "size": size, "actions": actions}

        return 200, {"objects": [instruct(each["oid"], each["size"]) for each in request.json["objects"]]}, {}

    def store(self, oid, data):
        if sha256(data) != oid:
            raise Refused(400, "", "The content does not have that hash")
        self.objects[oid] = data
        return 200, {}, {}

    def put(self, request, oid, part):
        if "authorization" in request.headers or "content-length" not in request.headers:
            raise Refused(400, "", "A signed URL takes a length and no other credentials")
        if not part:
            return self.store(oid, request.body)
        etag = f'"{sha256(request.body)}"'
        self.parts[oid, int(part), etag] = request.body
        return 200, b"", {"ETag": etag}

    def complete(self, request):
        oid, parts = request.json["oid"], request.json["parts"]
        return self.store(oid, b"".join(self.parts[oid, part["partNumber"], part["etag"]] for part in parts))

    def verify(self, request):
        is_there = len(self.objects.get(request.json["oid"], b"")) == request.json["size"]
        return (200, {}, {}) if is_there and request.has_token else refusal(404)

    def commit(self, request, name, revision):
        repo, sha = self.find(request, "models", name, revision, writes=True)
        header, *operations = map(json.loads, request.body.splitlines())
        if request.headers["content-type"] != "application/x-ndjson" or not header["value"]["summary"]:
            raise Refused(400)
        files = dict(repo.commits[sha])
        for operation in operations:
            match operation["key"], operation["value"]:
                case "file", {"path": path, "content": content, "encoding": "base64"} if not is_large(path):
                    files[path] = base64.b64decode(content)
                case "lfsFile", {"path": path, "oid": oid, "algo": "sha256"} if oid in self.objects:
                    files[path] = self.objects[oid]
                case "deletedFile", {"path": path} if path in files:
                    del files[path]
                case _:
                    raise Refused(400, "", f"Invalid {operation['key']}")
        sha = repo.commit(files, revision)
        return 200, {"success": True, "commitOid": sha, "commitUrl": f"{self.url}/{name}/commit/{sha}"}, {}


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        status, body, headers = self.server.hub.answer(
            Request(self.command, urlsplit(self.path).path, headers, body)
        )
        if not isinstance(body, bytes):
            body, headers = json.dumps(body).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "Connection": "close"} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass
