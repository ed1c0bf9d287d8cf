import ast

import pytest

from tests.support import machine

PACKAGE = machine.ROOT / "server" / "taskbay"
INNER_PARTS = {"catalog", "episodes", "provider"}
INNER_NAMES = {"Store", "Database", "Entry", "Catalog", "Taskset", "Episodes", "Episode", "Provider"}


def reaches(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            is_of_bay = ast.unparse(node.value).lower().endswith("bay")
            if node.attr == "adapter" or (is_of_bay and (node.attr in INNER_PARTS or node.attr[0] == "_")):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("taskbay."):
            layer = node.module.split(".")[1]
            names = {alias.name for alias in node.names}
            if layer == "adapters" or (layer in ("catalog", "episodes", "sandboxes") and names & INNER_NAMES):
                yield ast.unparse(node)


@pytest.mark.parametrize("code", ["self._bay.catalog.find(x)", "from taskbay.episodes.store import Store"])
def test_a_reach_is_noticed(code):
    assert list(reaches(code))


@pytest.mark.parametrize("layer", ["runs", "training", "surfaces", "cli"])
def test_nothing_above_the_bay_reaches_past_it(layer):
    files = {str(path.relative_to(PACKAGE)): path for path in (PACKAGE / layer).rglob("*.py")}
    assert files
    found = [(name, reach) for name in files for reach in reaches(files[name].read_text())]
    assert found == []
