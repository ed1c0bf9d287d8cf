"""Each family, end to end, on a made-up image in its layout."""

import pytest

from tests.support import machine, swe_images
from tests.support.leaks import assert_no_leak
from tests.support.swe import MARKER, ROWS, serving, work, write_rows

TASK = "made__up-1"
ENVIRONMENT_IS_ACTIVE = "command -v pytest"  # In the conda layouts, only the environment has it.
NOTHING_LATER = f"""
for commit in $(cat /later-commits); do if git cat-file -e $commit; then exit 1; fi; done
for repository in . part; do
    git -C $repository fsck --no-dangling
    if git -C $repository cat-file --batch-all-objects --batch | grep -a '{MARKER[:-1]}[t]'; then exit 1; fi
done
if grep -rs '{MARKER[:-1]}[t]' . /home /r2e_tests /srv /swebench /tmp /var/lib /proc/[0-9]*/cmdline
then exit 1; fi
test ! -e /home/fix-run.sh
test -z "$(git remote)$(git stash list)$(find /srv -name '*.pack')"
"""


@pytest.fixture(scope="module")
def serving_family(tmp_path_factory):
    """With one state folder, so that families of one layout share a snapshot."""
    machine.require_module("swebench")
    folder = tmp_path_factory.mktemp("families")
    return lambda family: serving(
        write_rows(folder / f"{family}.jsonl", [ROWS[family]]),
        images={TASK: swe_images.made_up(family)},
        home=folder / "home",
    )


@pytest.mark.parametrize("family", swe_images.LAYOUTS)
async def test_only_a_fix_earns_1_and_the_sandbox_does_not_give_it_away(family, serving_family):
    async with serving_family(family) as bay:
        task = await bay.get_task(TASK)
        await work(bay, TASK, NOTHING_LATER, ENVIRONMENT_IS_ACTIVE)
        gold, nothing = await bay.solve(TASK), await bay.grade(TASK, "")
    assert task.facets["family"] == (family,)
    assert (nothing.reward, gold.reward) == (0, 1), (nothing.reason, gold.reason)
    assert gold.info["files_changed"] == 1
    assert MARKER not in "".join(view.model_dump_json() for view in (task, nothing, gold))


# The surfaces are the same for every family. These have scripts, or images that ship tests and records.
@pytest.mark.parametrize("family", ["r2e", "swe_bench_multimodal", "swe_bench_pro"])
async def test_no_tool_or_resource_gives_the_fix_away(tmp_path, family):
    machine.require_module("swebench")
    source = write_rows(tmp_path / "rows.jsonl", [ROWS[family]])
    async with serving(source, images={TASK: swe_images.made_up(family)}, home=tmp_path / "home") as bay:
        await assert_no_leak(bay, MARKER)
        assert {episode.reward for episode in (await bay.list_episodes()).episodes} == {0, 1}
