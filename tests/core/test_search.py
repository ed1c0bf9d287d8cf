import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp_types import PromptReference

from taskbay import Bay
from taskbay.adapters import registry
from taskbay.catalog import taskset
from taskbay.catalog.index import Index, build_index
from taskbay.model import InputError, NotFoundError, Task
from tests.sql.support import make_source, row
from tests.support.servers import ask, refused
from tests.support.toy import write_toy

ROWS = [
    {"ask": 'Fix the "quoted" bug in foo-bar', "facets": {"level": ["hard"], "lang": ["en"]}},
    {
        "ask": "请写一首关于春天的诗",
        "facets": {"level": ["easy"], "lang": ["zh"]},
        "aliases": ["poem/train/6"],
    },
    {"ask": "Why does std::vector crash? NOT sure", "facets": {"level": ["hard"], "lang": ["en"]}},
    {"ask": "Café prices", "facets": {"level": ["medium"], "lang": ["en", "fr"]}},
]


def ids(hits):
    return [hit["ref"].removeprefix("toy/") for hit in hits["tasks"]]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ('"quoted', ["t0"]),
        ("foo-bar", ["t0"]),
        ("-bug", ["t0"]),
        ("std::vector", ["t2"]),
        ("NOT", ["t2"]),
        ("春天", ["t1"]),
        ("天春", []),
        ("cafe", ["t3"]),
        ("::", ["t2"]),
        ("bug crash", []),
        ("toy/t2", ["t2"]),
        ("", ["t0", "t1", "t2", "t3"]),
    ],
)
async def test_a_query_is_only_text(operator, query, found):
    async with operator(*ROWS) as client:
        assert ids(await ask(client, "search_tasks", query=query)) == found


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    path = tmp_path_factory.mktemp("index") / "index.sqlite"
    build_index(path, [Task(id=str(n), title="", brief=row["ask"]) for n, row in enumerate(ROWS)], "source")
    return Index(path)


@settings(max_examples=300)
@given(query=st.text(st.sampled_from(list("\"'*:-^(){}+ \0aé春NOT"))) | st.text())
def test_any_query_pages_exactly_what_it_counts(index, query):
    members = index.matching(query)
    assert len(index.page(members, query, 0, 10)) == members.bit_count()


def test_threads_that_share_an_index_each_get_their_own_task(index):
    def ids_read(position):
        return {index.task(position).id for _ in range(1000)}

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ids_read, range(4))) == [{"0"}, {"1"}, {"2"}, {"3"}]


async def test_facets_count_the_matches_and_keep_their_order(operator):
    async with operator(*ROWS) as client:
        hits = await ask(client, "search_tasks", filters={"lang": "en"})
        assert list(hits["facets"]["level"].items()) == [("medium", 1), ("hard", 2)]
        assert ids(await ask(client, "search_tasks", filters={"lang": ["zh", "fr"], "level": "easy"})) == [
            "t1"
        ]
        assert "Did you mean 'level'" in await refused(client, "search_tasks", filters={"levle": "easy"})


async def test_pages_cover_every_task_once_and_fit_a_result(operator):
    async with operator(*[{"facets": {"long": [f"{n % 2}" * 900]}} for n in range(150)]) as client:
        seen, cursor = [], None
        while cursor or not seen:
            result = await client.call_tool("search_tasks", {"limit": 1000, "cursor": cursor})
            assert len(result.content[0].text) <= 50_000
            seen, cursor = seen + ids(result.structured_content), result.structured_content["next_cursor"]
        assert seen == [f"t{n}" for n in range(150)]


async def test_a_seed_fixes_the_random_pick(operator):
    async with operator(*[{}] * 50) as client:
        picks = [(await ask(client, "random_task", seed=seed))["ref"] for seed in (0, 1, 2, 0)]
        assert picks[0] == picks[3]
        assert len(set(picks)) == 3


async def test_a_task_is_found_by_ref_id_or_alias_and_knows_its_neighbours(operator):
    async with operator(*ROWS) as client:
        for name in ("toy/t1", "t1", "poem/train/6", "toy/poem/train/6"):
            task = await ask(client, "get_task", task=name)
            assert (task["ref"], task["prev"], task["next"]) == ("toy/t1", "toy/t0", "toy/t2")
        assert (await ask(client, "get_task", task="t0"))["prev"] is None
        assert "search_tasks" in await refused(client, "get_task", task="t9")


async def test_an_ambiguous_id_lists_the_candidates(tmp_path):
    source = write_toy(tmp_path)
    async with Bay.open(f"a={source}", f"b={source}") as bay:
        with pytest.raises(InputError, match="a/t0, b/t0"):
            await bay.get_task("t0")


async def test_bad_rows_are_reported_and_the_others_served(operator):
    async with operator({}, {"ask": 7}, {"id": "t0"}, {}) as client:
        (listed,) = (await ask(client, "list_tasksets"))["tasksets"]
        assert listed["count"] == 2
        assert [(row["position"], row["cause"]) for row in listed["failed"]] == [
            (1, "ask: must be text"),
            (2, "an earlier task has the id 't0'"),
        ]


async def test_the_index_is_kept_and_follows_its_source(tmp_path, home, monkeypatch):
    monkeypatch.setattr(taskset, "_CHECK_PAUSE_FACTOR", 0)
    source = write_toy(tmp_path, {"ask": "before"})
    async with Bay.open(source):
        (index,) = home.glob("cache/index/*")
        built = index.stat().st_mtime_ns
    async with Bay.open(source) as bay:
        assert index.stat().st_mtime_ns == built
        write_toy(tmp_path, {"ask": "after!"})
        assert (await bay.get_task("t0")).brief == "after!"


async def test_a_source_that_breaks_while_served_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(taskset, "_CHECK_PAUSE_FACTOR", 0)
    sound, broken = (make_source(tmp_path / name, [row()]) for name in ("sound", "broken"))
    async with Bay.open(sound, broken, format="sql") as bay:
        (broken / "dev.json").write_text("[{")
        assert (await bay.get_task("sound/0")).runnable
        assert [view.failed_count for view in (await bay.list_tasksets()).tasksets] == [0, 1]
        for ref in ("broken/0", "broken/1"):
            with pytest.raises(InputError, match=r"broken has changed.*dev\.json: invalid JSON at line 1"):
                await bay.get_task(ref)
        (broken / "dev.json").write_text(json.dumps([row(question="Mended?")]))
        assert (await bay.get_task("broken/0")).title == "Mended?"


async def test_the_format_is_detected_again_only_when_the_source_has_changed(tmp_path, monkeypatch):
    source, detect, detected = write_toy(tmp_path, {"ask": "before"}), registry.detect, []
    monkeypatch.setattr(registry, "detect", lambda path, *more: detected.append(path) or detect(path, *more))
    for _ in range(2):
        async with Bay.open(source) as bay:
            assert (await bay.get_task("t0")).format == "toy"
    assert detected == [source]
    source.write_text('{"db_id": "shop", "question": "How many?", "query": "SELECT 1"}\n')
    with pytest.raises(InputError, match="could be sql or toy"):
        async with Bay.open(source):
            pass


def test_common_words_are_found_as_rare_ones_are(tmp_path):
    briefs = ["Count rows", "counting", "ROWS of rare things"] * 150 + ["count the unique rows", "rows"]
    tasks = [Task(id=str(id), title="", brief=brief, tools=()) for id, brief in enumerate(briefs)]
    build_index(tmp_path / "index", tasks, "source")
    with closing(Index(tmp_path / "index")) as index:
        for query in ("count", "COUNT rows", "cou", "rows unique", "rare count"):
            starts = [f" {word}" for word in query.lower().split()]
            wanted = [id for id, brief in enumerate(briefs) if all(s in f" {brief.lower()}" for s in starts)]
            assert sorted(index.page(index.matching(query), query, 0, 1000)) == wanted


async def test_a_long_task_is_cut_and_its_whole_is_a_resource(operator):
    async with operator({"ask": "word " * 60_000}) as client:
        result = await client.call_tool("get_task", {"task": "t0"})
        assert len(result.content[0].text) <= 50_000
        uri = result.structured_content["prompt"].rpartition("resource ")[2].rstrip("]")
        assert "word " * 60_000 in (await client.read_resource(uri)).contents[0].text


async def test_a_config_file_names_sources_and_their_options(tmp_path):
    write_toy(tmp_path, {}, {}, {})
    (tmp_path / "sound.txt").write_text("t2\r\n\r\nquiz/t0\r\n")
    config = tmp_path / "taskbay.toml"
    config.write_text('[tasksets.quiz]\nsource = "toy"\ntimeout_minutes = 0\nonly = "sound.txt"\n')
    async with Bay.open(config=config) as bay:
        assert [card.ref for card in await bay.all_tasks()] == ["quiz/t0", "quiz/t2"]
        assert (await bay.get_task("t0")).limits.timeout_minutes == 0
        with pytest.raises(NotFoundError):
            await bay.get_task("t1")
    config.write_text('[tasksets.quiz]\nsource = "toy"\nmax_step = 3\n')
    with pytest.raises(InputError, match="Did you mean 'max_steps'"):
        async with Bay.open(config=config):
            pass


async def test_the_solve_prompt_names_a_task_and_its_argument_is_completed(operator):
    async with operator(*ROWS) as client:
        prompt = await client.get_prompt("solve", {"task": "poem/train/6"})
        assert "'toy/t1'" in prompt.messages[0].content.text
        offered = await client.complete(PromptReference(name="solve"), {"name": "task", "value": "toy/vect"})
        assert offered.completion.values == ["toy/t2"]


async def test_settings_are_never_dropped_in_silence(tmp_path):
    source, config = write_toy(tmp_path), tmp_path / "taskbay.toml"
    config.write_text('[tasksets.quiz]\nsource = "toy"\nmax_steps = 3\n')
    async with Bay.open(source, config=config) as bay:
        assert (await bay.get_task("quiz/t0")).limits.max_steps == 3
    (tmp_path / "sound.txt").write_text("other/t0\n")
    async with Bay.open(source, options={"only": tmp_path / "sound.txt"}) as bay:
        assert "lists no task of toy" in (await bay.list_tasksets()).tasksets[0].failed[0].cause
    (tmp_path / "sound.txt").write_text("toy/t0\ntoy/t9\n")
    async with Bay.open(source, options={"only": tmp_path / "sound.txt"}) as bay:
        assert "'toy/t9', but there is no" in (await bay.list_tasksets()).tasksets[0].failed[0].cause
    config.write_text("")
    with pytest.raises(InputError, match="names no task set"):
        async with Bay.open(config=config):
            pass
