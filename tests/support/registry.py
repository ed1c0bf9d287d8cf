"""A real image registry on loopback that asks for a password, and small images to put into it."""

import base64
import gzip
import hashlib
import json
import platform
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pyarrow

from tests.support import machine

USER, PASSWORD = "tester", "open sesame"
_BCRYPT = "$2b$04$znxQDpLqZceXC7YiPYIpu.Hf1CXOYIK1EE3mCuFjHobOdCu4ZdZ02"
_LOGIN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
_COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "zstd": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def sha256(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry:
    def __init__(self, folder, host):
        self.folder = folder
        self.host = host
        self.docker_config = self.logged_in_at(host)

    def logged_in_at(self, host):
        """A value for DOCKER_CONFIG."""
        (folder := self.folder / f"docker-{host.rpartition(':')[2]}").mkdir()
        (folder / "config.json").write_text(json.dumps({"auths": {host: {"auth": _LOGIN}}}))
        return folder

    def push(self, name, layers, *, compression="gzip", architecture=ARCHITECTURE, digests=None, **config):
        """`layers` are tars, and `config` is as in `docker inspect`. Gives the reference."""
        document = {
            "os": "linux",
            "architecture": architecture,
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": digests or [sha256(layer) for layer in layers]},
        }
        kind = f"application/vnd.oci.image.layer.v1.tar+{compression}"
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self._blob(
                name, json.dumps(document).encode(), "application/vnd.oci.image.config.v1+json"
            ),
            "layers": [self._blob(name, _COMPRESSORS[compression](layer), kind) for layer in layers],
        }
        return self._manifest(name, manifest)

    def push_index(self, name, layers_by_architecture):
        manifests = []
        for architecture, layers in layers_by_architecture.items():
            self.push(name, layers, architecture=architecture)
            body = self.manifest(name)
            entry = {"mediaType": MANIFEST, "digest": sha256(body), "size": len(body)}
            manifests.append({**entry, "platform": {"os": "linux", "architecture": architecture}})
        return self._manifest(name, {"schemaVersion": 2, "mediaType": INDEX, "manifests": manifests})

    def push_archive(self, name, archive):
        """From `docker save`, with a manifest of Docker's own kind."""
        options = ["--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}", "--dest-compress-level=1"]
        target = f"{self.host}/{name}"
        command = [machine.require_program("skopeo"), "copy", *options, f"docker-archive:{archive}"]
        subprocess.run([*command, f"docker://{target}"], check=True, capture_output=True)
        return target

    def manifest(self, name):
        return self._call("GET", f"/v2/{name}/manifests/latest")[1]

    def downloads(self, layer, compression="gzip"):
        """How often this tar has been asked for."""
        blob = sha256(_COMPRESSORS[compression](layer))
        return len(re.findall(rf'"GET /v2/\S+/blobs/{blob} HTTP', (self.folder / "log").read_text()))

    def _blob(self, name, data, kind):
        place = self._call("POST", f"/v2/{name}/blobs/uploads/")[0]["Location"].partition(self.host)[2]
        self._call("PUT", f"{place}&digest={sha256(data)}", data)
        return {"mediaType": kind, "digest": sha256(data), "size": len(data)}

    def _manifest(self, name, manifest):
        self._call(
            "PUT", f"/v2/{name}/manifests/latest", json.dumps(manifest).encode(), manifest["mediaType"]
        )
        return f"{self.host}/{name}"

    def _call(self, method, path, data=None, kind="application/octet-stream"):
        headers = {"Authorization": f"Basic {_LOGIN}", "Content-Type": kind, "Accept": f"{MANIFEST}, {INDEX}"}
        request = Request(f"http://{self.host}{path}", data, headers, method=method)
        with build_opener(ProxyHandler({})).open(request) as response:
            return response.headers, response.read()


@contextmanager
def running_registry(folder: Path):
    (folder / "passwords").write_text(f"{USER}:{_BCRYPT}\n")
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": "127.0.0.1:0"},
        "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "passwords")}},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    command = [machine.require_program("docker-registry"), "serve", folder / "config.yml"]
    with (folder / "log").open("ab") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not (found := re.search(r"listening on ([\d.:]+)", (folder / "log").read_text())):
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.02)
            yield Registry(folder, found[1])
        finally:
            process.kill()
