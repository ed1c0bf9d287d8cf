"""The README and docs/ say only what works."""

import json
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from functools import cache

import pytest
import yaml
from typer.main import get_command

from taskbay import demo
from taskbay.catalog.config import load_config
from taskbay.cli import build_app
from tests.support.machine import ROOT
from tests.support.servers import ask, stdio_client

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, text=README):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@cache
def commands():
    return get_command(build_app()).commands


def check_command(line):
    _, name, *words = shlex.split(line, comments=True)
    flags = {flag for option in commands()[name].params for flag in option.opts + option.secondary_opts}
    assert {word.partition("=")[0] for word in words if word.startswith("--")} <= flags, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_references_are_those_of_the_code():
    for path, text in runpy.run_path(ROOT / "docs" / "generate.py")["pages"]().items():
        assert path.read_text() == text, "run `python docs/generate.py`"


def test_the_python_example_earns_its_reward():
    (example,) = blocks("python")
    assert subprocess.check_output([sys.executable, "-c", example], text=True).endswith("\n1.0\n")


async def test_the_client_configs_have_the_documented_shapes_and_start_a_server():
    text = README + (ROOT / "docs" / "serve.md").read_text()
    claude_and_cursor, vs_code = map(json.loads, blocks("json", text))
    (codex,) = map(tomllib.loads, blocks("toml", text))
    entries = [claude_and_cursor["mcpServers"], vs_code["servers"], codex["mcp_servers"]]
    entries = [servers["taskbay"] for servers in entries]
    assert [set(entry) - {"command", "args"} for entry in entries] == [
        set(),
        {"type"},
        {"startup_timeout_sec"},
    ]
    assert entries[1]["type"] == "stdio"
    for command, *sources in {tuple(entry["args"]) for entry in entries}:
        async with stdio_client(*[demo.FOLDERS["demo-sql"] for _ in sources]) as client:
            assert (command, (await ask(client, "search_tasks"))["total"] > 10) == ("serve", True)


def test_the_config_example_loads(tmp_path):
    (tmp_path / "taskbay.toml").write_text(blocks("toml", (ROOT / "docs" / "tasks.md").read_text())[0])
    assert [taskset.name for taskset in load_config([], tmp_path / "taskbay.toml", None).tasksets] == [
        "bird",
        "swe",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (name or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
    for line in re.findall(r"^taskbay .*", "".join(blocks("sh", text)).replace("\\\n", " "), re.MULTILINE):
        check_command(line)


def test_the_training_example_ends_with_a_reward(monkeypatch, tmp_path):
    (tmp_path / "bird").mkdir()
    (tmp_path / "bird" / "train").symlink_to(demo.FOLDERS["demo-sql"])
    monkeypatch.chdir(tmp_path)
    (example,), names = blocks("python", (ROOT / "docs" / "train.md").read_text()), {}
    exec(example, names)
    names["gym"].close()
    assert (names["text"], names["reward"]) == ("1\n1\n(1 rows)", 0)


@pytest.mark.parametrize("skill", sorted((ROOT / "skills").iterdir()), ids=lambda skill: skill.name)
def test_a_skill_has_its_name_and_uses_commands_that_exist(skill):
    _, header, body = (skill / "SKILL.md").read_text().split("---\n", 2)
    assert yaml.safe_load(header)["name"] == skill.name
    for line in re.findall(r"`(taskbay [a-z][^`]*)`", body):
        check_command(line)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in README] == []
