import sys

import pytest

from taskbay.bay import Bay
from taskbay.model import InputError
from tests.sql.support import ADAPTER, make_source, row

PLUGIN = """
from pathlib import Path
from taskbay.adapters.sql import ADAPTER

class Mine(ADAPTER):
    format = "mine"
    scans = []

    def scan(self):
        self.scans.append(1)
        title = (Path(__file__).parent / "texts" / "en" / "title.txt").read_text()
        return (task.model_copy(update={"title": title}) for task in super().scan())
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    make_source(folder / "set", [row()])
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield folder
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


async def title(*sources, **settings):
    async with Bay.open(*sources, sandbox="local", **settings) as bay:
        return (await bay.get_task("0")).title


@pytest.mark.parametrize("file", ["own_file.py", "own_package/__init__.py"])
async def test_the_index_follows_an_adapters_own_files_and_no_others(project, file):
    module = file.removesuffix(".py").removesuffix("/__init__")
    write(project / file, PLUGIN)
    for text in ("first", "the second"):
        write((project / file).parent / "texts/en/title.txt", text)
        assert await title("set", format=f"{module}:Mine") == text
    write(project / "results/unrelated.py", "")
    write(project / "unrelated.py", "")
    await title("set", format=f"{module}:Mine")
    assert len(sys.modules[module].Mine.scans) == 2


async def test_a_config_file_names_a_module_beside_it(project):
    write(project / "conf/own_file.py", PLUGIN)
    write(project / "conf/texts/en/title.txt", "mine")
    write(project / "conf/taskbay.toml", '[tasksets.a]\nsource = "../set"\nformat = "own_file:Mine"')
    assert await title(config="conf/taskbay.toml") == "mine"


async def test_classes_that_one_function_makes_share_no_index(project):
    for text in ("first", "second"):

        class Local(ADAPTER):
            def scan(self, text=text):
                return (task.model_copy(update={"title": text}) for task in super().scan())

        assert await title("set", format=Local) == text


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("own_absent:Mine", "No module named 'own_absent'"),
        ("own_file:Absent", "has no attribute 'Absent'"),
        ("own_file.py:Mine", "write module:Class"),
        ("own_file:", "write module:Class"),
        ("own_file:Path", "not a subclass"),
        ("own_broken:Mine", r"SyntaxError.*own_broken\.py, line 1"),
        ("taskbay.adapters.base:Adapter", "lacks the methods detect, grade"),
        (int, "not a subclass"),
    ],
)
async def test_a_bad_format_is_explained(project, format, message):
    write(project / "own_file.py", PLUGIN)
    write(project / "own_broken.py", "def")
    with pytest.raises(InputError, match=message):
        await title("set", format=format)
