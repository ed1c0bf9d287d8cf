"""What may be shown of a task: its card, its prompts, how it is graded, and the files in its workdir."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from taskbay.adapters.drafts import cached_copy
from taskbay.adapters.harbor.config import HarborOptions
from taskbay.adapters.harbor.dockerfile import Files, copied, placed
from taskbay.adapters.harbor.folder import DOCKERFILE, Step, TaskFolder
from taskbay.adapters.harbor.progress import ALWAYS_COLLECTED
from taskbay.adapters.rows import as_title
from taskbay.model import SANDBOX_TOOLS, JsonObject, Limits, System, Task
from taskbay.sandboxes.base import Build

# [metadata] is free-form, and some task sets explain the solution there.
FACETS = ("category", "difficulty", "domain", "language", "repo", "database", "kind", "tags")
_SHOWN_SETTINGS = ("workdir", "cpus", "memory_mb", "storage_mb", "gpus", "skills_dir")

_SHARED = """\
The tests run in the agent's own sandbox, beside whatever it left running. /tests and /logs/verifier are \
emptied first, so a reward file that the agent wrote does not count, and background processes that write one \
are cut off or ended. That cannot be made airtight: an agent with the verifier's rights can replace \
the programs that the tests use, or leave a process that reads or changes /tests. Only a separate verifier \
rules this out."""
_NO_REWARD = """\
A reward file that is missing, empty, unreadable or NaN is not a 0 by itself, and nor is a time-out. It \
scores 0 if the machine was sound and the reference solution passes here (with no reference: if the \
untouched task gets a reward). Otherwise the episode is unscored, as is any 0 where the reference fails."""

_BY_OUTPUT = """\
After `submit`, the hidden script /tests/{script} runs. Its exit status is ignored. The reward is 1 if \
Terminal-Bench's `{parser}` parser finds in its output that every test passed, and else 0."""
_NO_RESULTS = """\
Output with no results is not a 0 by itself, and nor is a time-out. It scores 0 if the machine was sound and \
the reference solution passes here (with no reference: if the untouched task gets results). Otherwise the \
episode is unscored, as is any 0 where the reference fails."""
_SHARED_BY_OUTPUT = """\
The tests run in the agent's own sandbox, beside whatever it left running. /tests is emptied first, and no \
file that the agent wrote is read as a result. That cannot be made airtight: an agent with the verifier's \
rights can replace the programs that the tests use, or leave a process that reads or changes /tests."""


def prompt(folder: TaskFolder, instruction: str) -> str:
    if not (skills := folder.config.environment.skills_dir):
        return instruction
    return (
        f"{instruction.rstrip()}\n\nSkills for this task are in {skills}: "
        "each folder there has a SKILL.md that says when and how to use it.\n"
    )


def describe(folder: TaskFolder, id: str, options: HarborOptions) -> Task:
    config, environment = folder.config, folder.config.environment
    instructions = [folder.instruction(step) for step in folder.steps]
    description = config.task.description.strip() if config.task else ""
    first_line = (description or instructions[0]).strip().partition("\n")[0].lstrip("# ")
    systems = tuple(System(name=name) for name in dict.fromkeys(it.name for it in environment.mcp_servers))
    aliases = [config.task.name] if config.task else []
    if id != folder.root.name:
        aliases.append(folder.root.name)
    return Task(
        id=id,
        title=as_title(first_line),
        brief="\n\n".join(instructions),
        prompt=prompt(folder, instructions[0]),
        tools=(*SANDBOX_TOOLS, "call_system") if systems else SANDBOX_TOOLS,
        facets=_facets(folder),
        aliases=tuple(aliases),
        identity=_identity(config.metadata),
        image=environment.docker_image,
        setup=_setup(folder),
        systems=systems,
        withheld=("tests", "solution", "the verifier's environment variables"),
        limits=_limits(folder, options),
        warnings=tuple(folder.unknown_keys()),
        locator={"folder": str(folder.root)},
    )


def _facets(folder: TaskFolder) -> dict[str, tuple[str, ...]]:
    config, facets = folder.config, {}
    for name in FACETS:
        given = config.metadata.get(name, [])
        values = [it for it in (given if isinstance(given, list) else [given]) if it and isinstance(it, str)]
        if name == "tags" and config.task:
            values += config.task.keywords
        if values:
            facets[name] = tuple(dict.fromkeys(values))
    modes = {"separate" if step.separate else "shared" for step in folder.steps}
    return {**facets, "verifier": tuple(sorted(modes))}


def _identity(metadata: dict[str, object]) -> str | None:
    if isinstance(identity := metadata.get("taskbay_identity"), str):
        return identity
    return f"mimo:{source_id}" if isinstance(source_id := metadata.get("source_id"), str) else None


def _limits(folder: TaskFolder, options: HarborOptions) -> Limits:
    seconds = [step.agent.timeout_sec or 0 for step in folder.steps]
    between_steps = sum(step.verifier.timeout_sec for step in folder.steps[:-1])
    total = min((sum(seconds) + between_steps) * options.timeout_multiplier, 1e9)
    steps = folder.config.metadata.get("reference_step_limit")
    return Limits(
        max_steps=steps if type(steps) is int and steps > 0 else None,
        timeout_minutes=total / 60 if all(seconds) else None,
        auto_submit=True,  # Harbor grades whatever is there when the time is up.
    )


def _setup(folder: TaskFolder) -> JsonObject:
    config, environment, first = folder.config, folder.config.environment, folder.steps[0]
    network = environment.network_mode or ("no-network" if environment.allow_internet is False else "public")
    facts: JsonObject = {
        **{name: getattr(environment, name) for name in _SHOWN_SETTINGS},
        "user": first.agent.user,
        "network": first.agent.network_mode or network,
        "allowed_hosts": list((first.agent if first.agent.network_mode else environment).allowed_hosts)
        or None,
        "steps": [step.name for step in config.steps] or None,
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def grading(folder: TaskFolder, options: HarborOptions) -> Iterator[str]:
    """Its paragraphs."""
    if folder.output_parser:
        yield _BY_OUTPUT.format(script=folder.test_script, parser=folder.output_parser)
        yield from (_step_line(folder.steps[0], options), _SHARED_BY_OUTPUT, _NO_RESULTS)
        return
    key = f"`{options.reward_key}`" if options.reward_key else "`reward`, else its only one, else reward.txt"
    yield (
        "After `submit`, the hidden script /tests/test.sh runs and writes the reward to /logs/verifier. "
        "Its exit status is ignored. reward.txt holds one number. reward.json wins over it and holds several "
        f"metrics: the reward is its key {key}, and all are reported in `info`."
    )
    if folder.config.steps:
        is_mean = folder.config.multi_step_reward_strategy == "mean"
        rule = "the mean of the steps" if is_mean else "that of the last step"
        yield (
            f"The task has {len(folder.steps)} steps in one sandbox. Each `submit` grades one and gives the "
            f"next prompt. The reward is {rule} reached. If the agent keeps a step from being set up or "
            "graded, that step and all later ones score 0."
        )
    yield "\n".join(_step_line(step, options) for step in folder.steps)
    if not all(step.separate for step in folder.steps):
        yield _SHARED
        if options.stop_processes:
            yield "The operator has all processes ended before the last tests."
    yield _NO_REWARD


def _step_line(step: Step, options: HarborOptions) -> str:
    line = f"- Step `{step.name}`: " if step.name else "- "
    if step.separate:
        paths = dict.fromkeys([ALWAYS_COLLECTED, *(artifact.source for artifact in step.artifacts)])
        line += f"A separate verifier runs in a fresh sandbox that gets only `{'`, `'.join(paths)}`"
    else:
        line += "A shared verifier runs in the agent's sandbox"
    line += f", for at most {step.verifier.timeout_sec * options.timeout_multiplier:g} s."
    needs = " and ".join(f"`{key}` is at least {minimum:g}" for key, minimum in step.thresholds.items())
    return f"{line} The task goes on only if {needs}." if needs else line


def workspace(task: TaskFolder, cache: Path) -> Path | None:
    """A folder of what is uploaded or copied by the Dockerfile, if anything, found without an engine."""
    environment, first = task.environment.folder, task.steps[0]
    workdir, files = "/", Files()
    uploads = [first.folder / "workdir"] if first.name else []
    if (environment / DOCKERFILE).is_file():
        task.require_public(environment)
        task.require_public(environment / DOCKERFILE)
        workdir, files = copied(Build(context=environment))
    elif not task.environment.has_build_files:
        uploads.insert(0, environment)
    workdir = task.config.environment.workdir or workdir
    for source in filter(Path.is_dir, uploads):
        task.require_public(source)
        files.update(placed(source, workdir))
    shown = {
        str(PurePosixPath(path).relative_to(workdir)): file
        for path, file in files.items()
        if PurePosixPath(workdir) in PurePosixPath(path).parents
    }
    return cached_copy(shown, cache) if shown else None
