"""Datasets on the Hugging Face hub, downloaded a few files at a time."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from taskbay.adapters.drafts import draft_of
from taskbay.extras import missing_extra
from taskbay.model import InfraError, InputError

_LOCATION = re.compile(r"hf://(?:datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+?))?/?")


@dataclass(frozen=True)
class HubCopy:
    """One revision of a dataset, of which `root` holds the files fetched so far."""

    repo: str
    revision: str
    root: Path
    files: Sequence[str]

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads those of `files` that are not under `root` yet."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._download, [name for name in files if not (self.root / name).exists()]))

    def fetch_folder(self, folder: str) -> Path:
        self.fetch([name for name in self.files if name.startswith(f"{folder}/")])
        return self.root / folder

    def _download(self, name: str) -> None:
        hub = _client()
        try:
            hub.hf_hub_download(
                self.repo, name, repo_type="dataset", revision=self.revision, local_dir=self.root
            )
        except Exception as error:
            raise InfraError(f"cannot download {name} from hf://{self.repo}: {error}") from error


def open_hub(location: str, cache: Path) -> HubCopy:
    """Lists `hf://org/dataset[@revision]`, once: the listing pins the revision until the cache is cleaned."""
    match = _LOCATION.fullmatch(location)
    if not match:
        raise InputError(f"{location}: a hub source is written hf://org/dataset or hf://org/dataset@revision")
    repo, wanted = match.groups()
    folder = cache / f"{repo}@{wanted or 'main'}".replace("/", "--")
    listing = folder / "listing.json"
    if not listing.exists():
        api = _client().HfApi()
        try:
            revision = api.dataset_info(repo, revision=wanted).sha
            files = api.list_repo_files(repo, repo_type="dataset", revision=revision)
        except Exception as error:
            raise InputError(f"cannot list {location}: {error}") from error
        (folder / "files").mkdir(parents=True, exist_ok=True)
        with draft_of(listing) as draft:
            draft.write_text(json.dumps({"revision": revision, "files": files}))
    saved = json.loads(listing.read_text())
    return HubCopy(repo, saved["revision"], folder / "files", saved["files"])


def _client() -> ModuleType:
    if remedy := missing_extra("hub", "huggingface_hub"):
        raise InputError(f"an hf:// source {remedy}")
    import huggingface_hub

    return huggingface_hub
