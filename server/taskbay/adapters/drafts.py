"""Cache files that appear whole or not at all."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from taskbay.sandboxes.files import digest, fingerprint, publish


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A place to make a file or folder, which becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(suffix=".part", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if draft.is_dir():
            publish(draft, path)
        else:
            draft.replace(path)


def cached_copy(files: Mapping[str, Path], cache: Path) -> Path:
    """A folder with a copy of each file under its name, less those whose folder's name a file has taken."""
    folder = cache / digest(*((name, fingerprint(file)) for name, file in sorted(files.items())))
    if not folder.exists():
        with draft_of(folder) as draft:
            for name, file in files.items():
                if not any(str(above) in files for above in PurePosixPath(name).parents):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(file, draft / name)
    return folder
