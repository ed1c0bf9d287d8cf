"""What every adapter must do, as pytest tests. Subclass `AdapterContract` in a test file of your own.

It cannot tell whether the rewards match the benchmark's: compare those on real data.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import anyio
import pytest

from taskbay.adapters.base import Adapter, HasFiles, NoSolutionError, Player, Source
from taskbay.bay import Bay
from taskbay.episodes.views import EpisodeView
from taskbay.model import BadRow, InputError, Key, Task, ToolError, as_text
from taskbay.testing.faults import FAULTS, FaultyServer, Injection, injections

_CLUMSY_ANSWER = "\0'\"</answer> ((" * 1000
_EMPTY_WORKDIR = "find . -mindepth 1 -delete"
# Only for a provider that isolates, as these reach the whole sandbox.
_WRECK_SANDBOX = "kill -9 -1; rm -rf /tmp /usr/bin /bin"


class AdapterContract:
    """Set `adapter_type` and `secrets`, and define a `source` fixture: the path of a few sound tasks."""

    adapter_type: ClassVar[type[Adapter[Any]]]
    secrets: ClassVar[Sequence[str]]
    """Text that is in the source's answers or hidden tests, and nowhere else."""
    options: ClassVar[Mapping[str, Any]] = {}
    images: ClassVar[Mapping[str, str]] = {}
    """Stand-ins for the tasks' own images, by id."""
    sandbox: ClassVar[str] = "auto"
    full_reward: ClassVar[float] = 1
    must_fork: ClassVar[bool] = False
    """Whether a refusal to fork the first task is a failure."""

    async def right_answer(self, adapter: Adapter[Any], task: Task, key: Key, player: Player) -> str | None:
        """Override it if the format has no reference solutions."""
        return await adapter.solve(task, key, player)

    def choose_injections(self, possible: list[Injection], *, is_right: bool) -> list[Injection]:
        """Which faults strike the right answer, or a wrong one. Override it to make the suite quicker."""
        return possible

    @pytest.fixture
    def adapter(self, source: Path, tmp_path_factory: pytest.TempPathFactory) -> Adapter[Any]:
        cache = tmp_path_factory.mktemp("home") / "cache"
        options = self.adapter_type.options_type.model_validate(self.options)
        return self.adapter_type(Source("contract", source, cache), options)

    @pytest.fixture
    def tasks(self, adapter: Adapter[Any]) -> list[Task]:
        """As the catalog hands them back: by way of JSON, named and completed."""
        entries = list(adapter.scan())
        assert entries, "the source has no task"
        assert not [entry for entry in entries if isinstance(entry, BadRow)], "the source has bad rows"
        stored = [Task.model_validate_json(entry.model_dump_json()) for entry in entries]
        return [adapter.complete(task.model_copy(update={"taskset": "contract"})) for task in stored]

    def test_it_detects_its_source(self, source: Path) -> None:
        assert self.adapter_type.detect(source)

    def test_it_claims_nothing_else(self, tmp_path_factory: pytest.TempPathFactory) -> None:
        folder = tmp_path_factory.mktemp("other")
        assert not self.adapter_type.detect(folder), "it claims an empty folder"
        others = {"rows.jsonl": b'{"colour": "red"}\n', "empty.json": b"", "image.png": b"\x89PNG\x00\xff"}
        for name, content in others.items():
            (folder / name).write_bytes(content)
            assert not self.adapter_type.detect(folder / name), f"it claims {name}"

    def test_tasks_are_named_apart_and_in_a_fixed_order(
        self, adapter: Adapter[Any], tasks: list[Task]
    ) -> None:
        assert len({task.id for task in tasks}) == len(tasks), "two tasks share an id"
        assert list(adapter.scan()) == list(adapter.scan()), "two scans differ"

    def test_tasks_say_what_to_do_and_how_it_is_graded(
        self, adapter: Adapter[Any], tasks: list[Task]
    ) -> None:
        assert adapter.reward_design.strip()
        for task in tasks:
            assert task.unrunnable is None, task.unrunnable
            assert task.prompt.strip() and "submit" in task.tools, f"{task.id} lacks a prompt or `submit`"
            assert adapter.grading(task).strip(), f"{task.id} has no grading text"

    def test_nothing_public_holds_a_secret(self, adapter: Adapter[Any], tasks: list[Task]) -> None:
        assert self.secrets, "plant a marker in the source's answers, and name it in `secrets`"
        for task in tasks:
            key = adapter.key(task)
            assert isinstance(key, Key)
            self._assert_public(f"the task {task.id}", task.model_dump_json())
            self._assert_public(f"the grading text of {task.id}", adapter.grading(task))
            self._assert_public(f"the repr of the key of {task.id}", repr(key))
            if isinstance(adapter, HasFiles) and isinstance(folder := adapter.workspace(task), Path):
                for file, content in _contents(folder):
                    self._assert_public(f"the workspace file {file}", as_text(content))

    def test_the_reference_earns_the_full_reward(self, adapter: Adapter[Any], tasks: list[Task]) -> None:
        try:
            views = anyio.run(self._check, adapter, tasks, True)
        except NoSolutionError:
            pytest.skip("the format has no reference solutions")
        for view in views:
            assert view.reward == pytest.approx(self.full_reward), f"{view.task}: {view.reason}"

    def test_doing_nothing_is_scored_and_earns_less(self, adapter: Adapter[Any], tasks: list[Task]) -> None:
        before = list(_contents(adapter.source.path))
        for view in anyio.run(self._check, adapter, tasks, False):
            assert view.reward is not None, f"{view.task} is unscored: {view.reason}"
            assert view.reward < self.full_reward, f"{view.task} rewards doing nothing"
        assert list(_contents(adapter.source.path)) == before, "the source was written to"

    def test_a_clumsy_agent_is_scored(self, adapter: Adapter[Any], tasks: list[Task]) -> None:
        async def play() -> None:
            async with Bay.open(f"contract={adapter.source.path}", **self._settings(adapter)) as bay:
                commands = [_EMPTY_WORKDIR, _WRECK_SANDBOX] if bay.isolates else [_EMPTY_WORKDIR]
                for command in commands:
                    view = await bay.start_episode(tasks[0].id)
                    with suppress(ToolError):
                        await bay.call(view.episode, "bash", command=command)
                    while not view.is_over:
                        view = await bay.submit(view.episode, _CLUMSY_ANSWER)
                    assert view.reward is not None, f"after `{command}` it is unscored: {view.reason}"
                    assert view.reward < self.full_reward, f"`{command}` earns the full reward"

        anyio.run(play)

    def test_a_fork_earns_what_its_parent_would(self, adapter: Adapter[Any], tasks: list[Task]) -> None:
        """On the first task. A session that does not opt in to forks must be refused."""
        server = FaultyServer(type(adapter), adapter.source.path, self._settings(adapter))
        try:
            untouched, fork, parent = anyio.run(server.play_forks, tasks[0].id, self.right_answer)
        except NoSolutionError:
            pytest.skip("the format has no reference solutions")
        except InputError as error:
            assert "cannot be forked" in str(error) and not self.must_fork, str(error)
            return
        assert parent.reward, f"after a fork, the right answer earns nothing: {parent.reason}"
        assert fork.reward == pytest.approx(parent.reward), f"the fork earns {fork.reward}: {fork.reason}"
        assert untouched.reward is not None, f"an earlier fork is unscored: {untouched.reason}"
        assert untouched.reward < parent.reward, "an earlier fork earns from its parent's later work"

    @pytest.mark.parametrize("fault", FAULTS)
    def test_a_fault_gives_the_true_reward_or_none(
        self, adapter: Adapter[Any], tasks: list[Task], fault: str, request: pytest.FixtureRequest
    ) -> None:
        """On the first task. The wrong answer goes first, so that a control run is already remembered."""
        server = FaultyServer(type(adapter), adapter.source.path, self._settings(adapter))
        count = anyio.run(self._inject, server, tasks[0].id, fault, False)
        with suppress(NoSolutionError):
            count += anyio.run(self._inject, server, tasks[0].id, fault, True)
        request.node.user_properties.append(("fault_combinations", count))

    def _assert_public(self, what: str, text: str) -> None:
        for secret in self.secrets:
            assert secret not in text and json.dumps(secret)[1:-1] not in text, f"{what} holds a secret"

    def _settings(self, adapter: Adapter[Any]) -> dict[str, Any]:
        return {
            "format": type(adapter),
            "options": self.options,
            "images": self.images,
            "sandbox": self.sandbox,
            "home": adapter.source.cache.parent,
        }

    async def _check(self, adapter: Adapter[Any], tasks: list[Task], solved: bool) -> list[EpisodeView]:
        async with Bay.open(f"contract={adapter.source.path}", **self._settings(adapter)) as bay:
            views = [await (bay.solve if solved else bay.do_nothing)(task.id) for task in tasks]
        for task, view in zip(tasks, views, strict=True):
            self._assert_public(f"the outcome of {task.id}", view.model_dump_json())
        return views

    async def _inject(self, server: FaultyServer, task: str, fault: str, is_right: bool) -> int:
        """Gives the number of combinations that it has tried."""
        agent = self.right_answer if is_right else _do_nothing
        calm = await server.play(task, agent)
        assert calm and calm.reward is not None, f"it is unscored with no fault: {calm and calm.reason}"
        assert calm.reward > 0 or not is_right, f"the right answer earns nothing: {calm.reason}"
        can_repeat = not server.holds_sandbox
        chosen = self.choose_injections(injections(server.steps, fault), is_right=is_right)
        wrong = []
        for injection in chosen:
            view = await server.play(task, agent, injection)
            reward, reason = (view.reward, view.reason) if view else (None, "it was never stored")
            is_retried = can_repeat and injection.step.phase == "grade" and not injection.for_good
            if reward != calm.reward and (reward is not None or is_retried):
                wrong.append(f"{injection} gave {reward} ({reason})")
        assert not wrong, "\n".join([f"with no fault, it earns {calm.reward}", *wrong])
        return len(chosen)


async def _do_nothing(adapter: Adapter[Any], task: Task, key: Key, player: Player) -> str:
    return ""


def _contents(path: Path) -> Iterator[tuple[Path, bytes]]:
    return ((file, file.read_bytes()) for file in (path, *sorted(path.rglob("*"))) if file.is_file())
