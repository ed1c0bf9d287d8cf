import difflib
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskbay.surfaces.explorer import wording
from taskbay.surfaces.explorer.charts import plot, treemap
from taskbay.surfaces.explorer.diffs import compare, read_patch
from taskbay.surfaces.explorer.wording import prose
from tests.explorer.samples import Html

quick = settings(max_examples=50)
lines = st.lists(st.sampled_from(["a", "b", "", "-- a/x", "++ b/x", "diff --git a/x b/x", "@@ -1 +1 @@"]))


@quick
@given(st.lists(st.integers(1, 100_000), min_size=1, max_size=15), st.integers(0, 1000))
def test_treemap_cells_are_in_proportion_and_do_not_overlap(counts, without):
    total = sum(counts) + without
    cells = treemap({str(n): count for n, count in enumerate(counts)}, without, aspect=2)
    assert sum(cell.count for cell in cells) == total
    for cell in cells:
        assert cell.width * cell.height == pytest.approx(10_000 * cell.count / total)
        assert max(cell.x + cell.width, cell.y + cell.height) < 100.001
    for a, b in combinations(cells, 2):
        across = min(a.x + a.width, b.x + b.width) - max(a.x, b.x)
        down = min(a.y + a.height, b.y + b.height) - max(a.y, b.y)
        assert min(across, down) < 0.001


def test_equal_counts_make_squares():
    assert {(c.width, c.height) for c in treemap(dict.fromkeys("abcd", 1), 0, aspect=1)} == {(50, 50)}


@quick
@given(lines, lines)
def test_a_patchs_lines_have_their_numbers_whatever_they_look_like(old, new):
    names = ["one.py", "two.py"]
    patch = "".join(
        f"{x}\n" for n in names for x in difflib.unified_diff(old, new, f"a/{n}", f"b/{n}", lineterm="")
    )
    files = read_patch(patch)
    assert [file.path for file in files] == (names if old != new else [])
    for file in files:
        assert file.count("added") - file.count("removed") == len(new) - len(old)
        assert all(old[line.old - 1] == line.text for line in file.lines if line.old)
        assert all(new[line.new - 1] == line.text for line in file.lines if line.new)


def test_gits_own_headers():
    files = read_patch(
        'diff --git "a/\\346\\226\\207.png" "b/\\346\\226\\207.png"\n'
        "index 1..2\nGIT binary patch\nliteral 3\nzzz\n"
        "diff --git a/my file b/my file\ndeleted file mode 100644\n--- a/my file\t\n+++ /dev/null\n"
        "@@ -1 +0,0 @@\n-gone\n\\ No newline at end of file\n"
    )
    assert [(file.path, len(file.lines)) for file in files] == [("文.png", 1), ("my file", 4)]
    assert [line.text for line in read_patch("not\na patch")[0].lines] == ["not", "a patch"]


@quick
@given(lines, lines)
def test_an_edit_shows_both_of_its_texts(old, new):
    shown = compare("f", *("".join(f"{line}\n" for line in text) for text in (old, new))).lines
    assert [line.text for line in shown if line.kind != "added"] == old
    assert [line.text for line in shown if line.kind != "removed"] == new


def test_a_long_run_is_plotted_as_means_and_rewards_may_be_negative():
    drawn = plot(["name"] * 4000, [-1.0] * 1000 + [3.0] * 3000)
    assert (drawn.low, drawn.high, drawn.per_point, len(drawn.points)) == (-1, 3, 10, 400)
    assert (drawn.points[0].y, drawn.points[-1].y, drawn.points[-1].mean_y) == (100, 0, 25)
    assert [(bar.reward, bar.count) for bar in drawn.bars] == [(-1, 1000), (3, 3000)]


def test_markdown_keeps_only_links_to_the_web():
    page = Html(
        prose(
            "# Title\n<b>raw</b> ![i](/i.png) [a](javascript:x) [b](/sign-out) [c](data:image/png;base64,AA) "
            "[d](https://example.org/) **bold** __init__\n\n|x|\n|-:|\n|1|"
        )
    )
    assert page.links("") == ["https://example.org/"]
    assert {tag for tag, _ in page.elements}.isdisjoint({"b", "img", "h1"})
    assert len(page.all("strong")) == 1 and page.all("td") == [{}]
    assert "<b>raw</b>" in page.text and "__init__" in page.text


def test_a_reward_is_never_rounded_to_a_whole_number():
    assert [wording.reward(r) for r in (1.0, -0.0, 2 / 3, 0.9999, 1e-05)] == [
        "1",
        "0",
        "0.667",
        "0.9999",
        "1e-05",
    ]
