import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskbay.adapters.mimo import MimoAdapter, briefs
from taskbay.bay import Bay
from taskbay.model import InfraError, InputError, NotFoundError
from tests.support import machine, mimo, mimo_play
from tests.support.judge import fake_judge
from tests.support.leaks import assert_no_leak
from tests.support.mimo import CODE, CYBER, MUSIC, TERMINAL, WEBDEV, WORKPLACE
from tests.support.mimo_play import open_bay

IMAGES = "xiaomimimo/mimo-v2.6-rl-oss"


def lookup(source, **options):
    return Bay.open(source, sandbox="local", options=options)


async def test_every_kind_has_its_refs_image_limits_and_facets(release):
    expected = {
        "code/train/0": (CODE, f"{IMAGES}:{CODE}", 500, 60, {"programming_language": "Python"}),
        "webdev/train/0": (WEBDEV, f"{IMAGES}:webdev-rl-opensource", 64, 30, {"site_type": "portfolio"}),
        "cyber/train/0": (CYBER, f"{IMAGES}:arvo-v1-10001", 300, 60, {"project": "tag"}),
        "music/train/0": (MUSIC, None, None, None, {"family": "folk", "tempo": "80-120", "voices": "2"}),
        "general/train/0": (WORKPLACE, "example/mimo:general-agent-env-0", 500, 60, {"tier": "2"}),
        "general/train/1": (TERMINAL, f"{IMAGES}:general-agent-env-7", 500, 10, {"kind": "terminal"}),
    }
    async with lookup(release) as bay:
        for row, (id, image, steps, minutes, facets) in expected.items():
            task = await bay.get_task(row)
            assert task == await bay.get_task(id) == await bay.get_task(f"mimo/{row}")
            assert (task.ref, task.setup.get("image")) == (f"mimo/{id}", image)
            assert (task.limits.max_steps, task.limits.timeout_minutes) == (steps, minutes)
            assert {name: task.facets[name][0] for name in facets} == facets
            assert task.prompt.endswith(task.brief) and task.facets["language"][0] == "English"
        music = await bay.get_task("music-gk-0001")
        assert (music.prev, music.next) == (f"mimo/{CYBER}", f"mimo/{WORKPLACE}")
        assert (music.rollout_args, music.prompt) == ({"max_tokens": 100_000}, music.brief)
        assert (await bay.get_task(CYBER)).setup["typical_cost"]["minutes"] == 12
        assert list((await bay.get_task(WEBDEV)).facets["framework"]) == ["React", "Tailwind"]


async def test_ordinal_facets_keep_their_order(tmp_path):
    asked = [(10, 140, "12/8"), (10, 140, "12/8"), (2, 120, "3/4"), (1, 79, "6/8")]
    rows = [mimo.music_row(f"n{n}", nvoice_want=v, bpm=b, meter=m) for n, (v, b, m) in enumerate(asked)]
    async with lookup(mimo.write_release(tmp_path, music=rows)) as bay:
        facets = (await bay.search_tasks()).facets
    assert list(facets["voices"]) == ["1", "2", "10"]
    assert list(facets["tempo"]) == ["under 80", "80-120", "over 120"]
    assert list(facets["meter"]) == ["3/4", "6/8", "12/8"]


@pytest.mark.parametrize(
    ("part", "count"), [("code.parquet", 2), ("general", 2), ("general/train.parquet", 2)]
)
async def test_part_of_the_release_is_a_source(release, part, count):
    async with lookup(release / part) as bay:
        [taskset] = (await bay.list_tasksets()).tasksets
        assert (taskset.format, taskset.count) == ("mimo", count)
        assert ("Code:" in taskset.reward_design) is (part == "code.parquet")
        if part != "code.parquet":
            task = await bay.get_task("general/train/0")
            assert (len(task.systems), task.setup["image"]) == (2, "example/mimo:general-agent-env-0")


@pytest.mark.parametrize("domain", ["code", "webdev", "cyber", "music"])
async def test_a_renamed_file_is_known_by_its_rows(release, tmp_path, domain):
    async with lookup(shutil.copy(release / mimo.FILES[domain], tmp_path / "rows.parquet")) as bay:
        assert (await bay.get_task(f"{domain}/train/0")).facets["domain"][0] == domain


def test_other_rows_under_the_same_name_are_not_claimed(tmp_path):
    row = {"prompt": [{"role": "user", "content": "1 + 1?"}], "extra_info": {"index": 0}}
    mimo.write_rows(tmp_path / "code.parquet", [row])
    assert not MimoAdapter.detect(tmp_path)


async def test_a_bad_row_is_reported_by_field_and_renumbers_no_other(tmp_path):
    unparsed = mimo.code_row("unparsed")
    unparsed["extra_info"]["instance_json"] = '{"test_patch": "MARKER-'
    release = mimo.write_release(
        tmp_path,
        code=[
            unparsed,
            mimo.code_row("a", test_patch=None),
            mimo.code_row("b", test_patch="MARKER-"),
            mimo.code_row("c", verifier_timeout_sec=0),
            mimo.code_row(),
        ],
        cyber=[mimo.cyber_row(crash="It crashes.")],
        general=[
            mimo.workplace_row("../up"),
            mimo.terminal_row(tests={"../test.sh": ""}),
            mimo.terminal_row(tests_files=json.dumps({"test.sh": "MARKER-!"})),
        ],
    )
    (release / "music.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    async with lookup(release) as bay:
        failures = bay.catalog.tasksets[release.name].snapshot.index.failures
        assert (await bay.get_task("code/train/4")).ref.endswith(CODE)
    assert [(failure.position, failure.cause.partition(":")[0]) for failure in failures] == [
        (0, "extra_info.instance_json"),
        (1, "test_patch"),
        (2, "test_patch"),
        (3, "verifier_timeout_sec"),
        (0, "description"),
        (None, f"{release / 'music.parquet'} is a Git LFS pointer, not the data"),
        (0, "instance_id"),
        (1, "tests_files"),
        (2, "tests_files"),
    ]
    assert "MARKER" not in str(failures)


async def test_grading_text_says_what_is_checked(release):
    expected = {
        CODE: ["`tests/test_stats.py`", "1800 s"],
        TERMINAL: ["`test_outputs.py`", "240 s"],
        CYBER: ["`read_name`", "`AddressSanitizer`"],
        WEBDEV: ["`premium_assets`"],
        MUSIC: ["Human range"],
        WORKPLACE: [
            "| paid | critical | code | 37.5% |",
            "| balance | important | judge | 50.0% | Does the reply give what is still owed?",
            "| no_refund |  | gate | none |",
            "| looks |  | skipped | none |",
        ],
    }
    async with lookup(release) as bay:
        for task, parts in expected.items():
            text = await bay.get_grading(task)
            assert [part for part in parts if part not in text] == []


async def test_a_workplace_shows_its_files_tools_and_tables_without_running_its_code(release, tmp_path):
    with (release / "general/envs" / WORKPLACE / "tools/crm.py").open("a") as module:
        module.write(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    async with lookup(release) as bay:
        task = await bay.get_task(WORKPLACE)
        assert await bay.read_task_file(WORKPLACE, "docs/policy.md") == mimo.POLICY
        assert [(t.system, t.name) for t in (await bay.list_tables(WORKPLACE)).tables] == [
            ("crm", "customers"),
            ("ledger", "invoices"),
        ]
        assert (await bay.read_table(WORKPLACE, "invoices", "ledger")).total == 3
    assert {system.name: [tool.name for tool in system.tools] for system in task.systems} == {
        "crm": ["delete_customer", "search"],
        "ledger": ["list_invoices", "mark_paid", "search"],
    }
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("task", [WORKPLACE, WEBDEV])
async def test_with_no_judge_a_task_says_so_before_it_starts(release, task):
    async with lookup(release) as bay:
        assert "judge_model" in (await bay.get_task(task)).why_not


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("", None, "is missing"),
        ("instruction.md", None, "instruction.md"),
        ("verifier_meta.json", '{"items": MARKER', "verifier_meta.json: invalid JSON at line 1"),
        (
            "verifier_meta.json",
            '{"items": [{"id": "a", "method": "rule", "weight": "MARKER"}]}',
            "items.0.weight",
        ),
        ("verifier_meta.json", '{"items": []}', "no check counts"),
        ("tools/crm.py", "def MARKER(:", "crm.py is not valid Python (line 1)"),
        ("tools/crm.py", None, "lacks some of the systems"),
        ("system/crm/state.db", None, "state.db"),
    ],
)
async def test_a_damaged_task_folder_is_listed_but_not_runnable(release, name, content, cause):
    path = release / "general/envs" / WORKPLACE / name
    if content is None:
        path.rename(release / "moved")
    else:
        path.write_text(content)
    async with lookup(release) as bay:
        task = await bay.get_task(WORKPLACE)
    assert not task.runnable and cause in task.why_not and "MARKER" not in task.why_not


async def test_a_hub_cache_of_links_is_read_but_a_link_to_a_secret_is_not(tmp_path):
    release = mimo.write_release(tmp_path / "snapshots" / "abc")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in release.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    (tmp_path / "outside.txt").write_text("MARKER-outside")
    (release / "general/envs" / WORKPLACE / "workspace/link.txt").symlink_to(tmp_path / "outside.txt")
    async with lookup(release) as bay:
        assert await bay.read_task_file(WORKPLACE, "docs/policy.md") == mimo.POLICY
        assert (await bay.list_tables(WORKPLACE)).total == 2
        with pytest.raises(NotFoundError):
            await bay.read_task_file(WORKPLACE, "link.txt")


async def test_a_folder_with_no_rows_says_what_is_expected(tmp_path):
    with pytest.raises(InputError, match=r"expected code\.parquet"):
        async with Bay.open(tmp_path, format="mimo"):
            pass


@pytest.mark.parametrize("kind", ["code", "webdev", "cyber", "music", "workplace", "terminal"])
async def test_no_secret_reaches_a_client(tmp_path, kind):
    if kind == "webdev":
        mimo_play.require_browser()
    if kind == "music":
        machine.require_program("abc2midi")
    row = getattr(mimo, f"{kind}_row")()
    release = mimo.write_release(tmp_path / "mimo", **{kind if kind in mimo.FILES else "general": [row]})
    with_image = [] if kind == "music" else [row["extra_info"]["instance_id"]]
    with fake_judge({"score": 0, "why": "MARKER-judge-reason"}) as judge:
        async with open_bay(release, *with_image, **judge.options | {"judge_api_key": "MARKER-key"}) as bay:
            await assert_no_leak(bay, mimo.MARKER)
            assert (await bay.list_episodes(status="scored")).episodes
    assert bool(judge.requests) is (kind == "workplace")


async def test_a_file_that_was_replaced_never_gives_another_rows_key(release):
    async with lookup(release) as bay:
        entry = await bay.catalog.find(CODE)
        mimo.write_rows(release / mimo.FILES["code"], [mimo.code_row("another")])
        with pytest.raises(InfraError, match="has changed since"):
            entry.adapter.key(entry.task)


async def test_a_music_row_may_leave_its_numbers_empty(tmp_path):
    async with lookup(mimo.write_release(tmp_path, music=[mimo.music_row(nvoice_want="", bpm="")])) as bay:
        assert {"voices", "tempo"}.isdisjoint((await bay.get_task(MUSIC)).facets)


@pytest.mark.parametrize(
    ("brief", "title", "language"),
    [
        (
            "Hi team,\n\n## Close the U.S. books for Acme Inc. today. Then rest.",
            "Close the U.S. books for Acme Inc. today.",
            "English",
        ),
        ("请为一家位于杭州的咖啡馆做一个网站。要有菜单。", "请为一家位于杭州的咖啡馆做一个网站。", "Chinese"),
        (
            "Crea una web para el taller con los precios",
            "Crea una web para el taller con los precios",
            "Spanish",
        ),
    ],
)
def test_title_and_language_come_from_the_brief(brief, title, language):
    assert (briefs.title(brief), briefs.language(brief)) == (title, language)


@given(st.text(min_size=1).filter(str.strip))
def test_any_brief_has_a_short_title(brief):
    assert 0 < len(briefs.title(brief)) <= 120
