"""Cache files that appear whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from taskbay.sandboxes.files import publish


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
