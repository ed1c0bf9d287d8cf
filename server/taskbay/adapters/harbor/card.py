"""What may be shown of a Harbor task: its card, its prompts and how it is graded."""

from collections.abc import Iterator

from taskbay.adapters.harbor.artifacts import ALWAYS_COLLECTED
from taskbay.adapters.harbor.config import Environment, unknown_keys
from taskbay.adapters.harbor.folder import Step, TaskFolder
from taskbay.adapters.harbor.options import HarborOptions
from taskbay.model import SANDBOX_TOOLS, JsonObject, Limits, System, Task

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


def prompt(folder: TaskFolder, step: Step) -> str:
    return _with_skills(folder.instruction(step), folder.config.environment)


def describe(folder: TaskFolder, options: HarborOptions) -> Task:
    config, environment = folder.config, folder.config.environment
    instructions = [folder.instruction(step) for step in folder.steps]
    description = config.task.description.strip() if config.task else ""
    first_line = (description or instructions[0]).strip().partition("\n")[0].lstrip("# ")
    systems = tuple(System(name=name) for name in dict.fromkeys(it.name for it in environment.mcp_servers))
    return Task(
        id=folder.root.name,
        title=first_line if len(first_line) <= 120 else f"{first_line[:117]}...",
        brief="\n\n".join(instructions),
        prompt=_with_skills(instructions[0], environment),
        tools=(*SANDBOX_TOOLS, "call_system") if systems else SANDBOX_TOOLS,
        facets=_facets(folder),
        aliases=(config.task.name,) if config.task else (),
        identity=_identity(config.metadata),
        image=environment.docker_image,
        setup=_setup(folder),
        systems=systems,
        withheld=("tests", "solution", "the verifier's environment variables"),
        limits=_limits(folder, options),
        warnings=tuple(unknown_keys(config)),
        locator={"folder": str(folder.root)},
    )


def grading(folder: TaskFolder, options: HarborOptions) -> str:
    return "\n\n".join(_grading(folder, options))


def _with_skills(instruction: str, environment: Environment) -> str:
    if not environment.skills_dir:
        return instruction
    return (
        f"{instruction.rstrip()}\n\nSkills for this task are in {environment.skills_dir}: "
        "each folder there has a SKILL.md that says when and how to use it.\n"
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
        "steps": [step.name for step in config.steps] or None,
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def _grading(folder: TaskFolder, options: HarborOptions) -> Iterator[str]:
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
