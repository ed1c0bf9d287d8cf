"""An environment's definition, with its compose file if any, worked out into what a provider starts."""

import os
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NoReturn

from taskbay.adapters.harbor import compose_file
from taskbay.adapters.harbor.compose_file import BuildTable, ComposeFile, ServiceTable, read_env_file
from taskbay.adapters.harbor.config import MAIN, Environment, HarborOptions, Healthcheck, Networked, Phase
from taskbay.adapters.harbor.folder import COMPOSE_FILE, DOCKERFILE, Definition, TaskFolder
from taskbay.model import InputError
from taskbay.sandboxes.base import Build, Network, SandboxSpec, Service

_LOG_FOLDERS = {
    "VERIFIER_LOGS": "/logs/verifier",
    "AGENT_LOGS": "/logs/agent",
    "ARTIFACTS": "/logs/artifacts",
}
_IDLE_COMMANDS = ("sleep infinity", "tail -f /dev/null")


class Blueprint:
    """Raises `InputError` for what no sandbox can honour, and for a host variable that it may not read."""

    def __init__(
        self,
        task: TaskFolder,
        definition: Definition,
        options: HarborOptions,
        image: str | None,
        phases: Collection[Phase],
    ) -> None:
        """`image` replaces the main container's, and `phases` are those that will take place in it."""
        self._task = task
        self._definition = definition
        self._settings = settings = definition.settings
        self._options = options
        self._path = definition.folder / COMPOSE_FILE
        env = options.resolve(settings.env)
        _check_machine(settings)
        if definition.folder.exists():
            self._admit(definition.folder)
        self._variables = options.host_env() | env
        self._compose, self._unset = ComposeFile(), set[str]()
        if self._path.is_file():
            self._compose, self._unset = self._read_compose()
        self.main = main = self._compose.services.get(MAIN) or ServiceTable()
        self._is_offline = is_offline = self._check_networks() or options.network == "none"
        network = "none" if is_offline else _baseline(settings)
        self.spec = spec = SandboxSpec(
            image=image or self._main_image(),
            workdir=settings.workdir or main.working_dir,
            user=main.user,
            env=self._service_env(main) | env,
            cpus=main.limits.cpus or settings.cpus,
            memory_mb=main.limits.memory or settings.memory_mb,
            network=network,
            switches_network=not is_offline and any(_network(it) not in (None, network) for it in phases),
            switches_user=definition is task.environment and any(phase.user for phase in phases),
            services=tuple(self._services(network)),
        )
        if spec.services and spec.switches_network and network == "public":
            self._refuse("services", "side services cannot follow a phase that closes the network")
        self.uploads = tuple(self._uploads())
        """Files or folders of the task, each with its place in the sandbox."""
        command = " ".join(main.command or ()).removeprefix("bash -c ").removeprefix("sh -c ")
        self.command = () if command in _IDLE_COMMANDS else main.command or ()
        """Empty if the main container only has to stay alive."""
        self.healthchecks = tuple(filter(None, [_healthcheck(main), settings.healthcheck]))

    def network(self, phase: Networked) -> Network:
        return "none" if self._is_offline else _network(phase) or self.spec.network

    def warnings(self) -> Iterator[str]:
        for name in sorted(self._unset):
            yield f"{COMPOSE_FILE}: ${name} is empty. To take it from the host, add `-o allow_env={name}`."

    def _read_compose(self) -> tuple[ComposeFile, set[str]]:
        self._admit(self._path)
        if (dotenv := self._definition.folder / ".env").is_file():
            self._variables = read_env_file(self._admit(dotenv), self._variables) | self._variables
        settings = self._settings
        given_by_harbor = {
            "CONTEXT_DIR": str(self._definition.folder),
            "MAIN_IMAGE_NAME": MAIN,
            "PREBUILT_IMAGE_NAME": settings.docker_image or "",
            "CPUS": str(settings.cpus or 0),
            "MEMORY": f"{settings.memory_mb or 0}M",
            **{f"{side}_{name}_PATH": it for name, it in _LOG_FOLDERS.items() for side in ("ENV", "HOST")},
        }
        return compose_file.read_compose(self._path, self._variables | given_by_harbor)

    def _admit(self, path: str | Path) -> Path:
        """A path that the definition names, which must not show the host's files or the task's secrets."""
        full = self._definition.folder / path
        (self._task.require_inside if self._definition.holds_tests else self._task.require_public)(full)
        if not full.exists():
            raise InputError(f"{full} is missing")
        return full

    def _refuse(self, key: str, why: str) -> NoReturn:
        raise InputError(f"{self._path}: {key}: {why}")

    def _main_image(self) -> str | Build:
        named = self.main.image if self.main.image != MAIN else None
        if self.main.build is None and (prebuilt := self._settings.docker_image):
            return named or prebuilt
        if self.main.build is None and named and not (self._definition.folder / DOCKERFILE).is_file():
            return named
        return self._settings.docker_image or self._build(self.main.build or BuildTable())

    def _build(self, table: BuildTable) -> Build:
        context = self._admit(table.context)
        self._admit(context / table.dockerfile)
        return Build(
            context=Path(os.path.realpath(context)),
            dockerfile=table.dockerfile,
            args=self._filled(table.args),
            target=table.target,
            network="none" if "none" in (table.network, self._options.network) else "public",
            timeout_seconds=self._settings.build_timeout_sec * self._options.timeout_multiplier,
        )

    def _filled(self, table: dict[str, str | None]) -> dict[str, str]:
        """A name with no value is passed through, if there is such a variable."""
        values = {name: self._variables.get(name) if it is None else it for name, it in table.items()}
        return {name: value for name, value in values.items() if value is not None}

    def _service_env(self, service: ServiceTable) -> dict[str, str]:
        env: dict[str, str] = {}
        for name in service.env_file:
            env |= read_env_file(self._admit(name), env | self._variables)
        return env | self._filled(service.environment)

    def _check_networks(self) -> bool:
        """Whether the compose file cuts the services off from the outside."""
        services = {**self._compose.services, MAIN: self.main}
        for name, service in services.items():
            is_lone_and_offline = service.network_mode == "none" and len(services) == 1
            if service.network_mode not in (None, "bridge") and not is_lone_and_offline:
                self._refuse(f"services.{name}.network_mode", "only a lone `main` may set it, to none")
        used = {network for service in services.values() for network in service.networks or ["default"]}
        if len(used) > 1:
            self._refuse("networks", f"all services must share one network, not {', '.join(sorted(used))}")
        network = self._compose.networks.get(used.pop())
        return self.main.network_mode == "none" or bool(network and network.internal)

    def _services(self, network: Network) -> Iterator[Service]:
        tables = self._compose.services
        for name in self._start_order():
            table = tables[name]
            if any(mount.is_bind for mount in table.volumes):
                self._refuse(f"services.{name}.volumes", "a side service takes no bind mount: COPY the files")
            if table.build is None and table.image is None:
                self._refuse(f"services.{name}", "it needs `image` or `build`")
            aliases = [alias for attachment in table.networks.values() for alias in attachment.aliases]
            conditions = {it.depends_on[name].condition for it in tables.values() if name in it.depends_on}
            yield Service(
                name=name,
                spec=SandboxSpec(
                    image=self._service_image(table),
                    workdir=table.working_dir,
                    user=table.user,
                    env=self._service_env(table),
                    cpus=table.limits.cpus or None,
                    memory_mb=table.limits.memory or None,
                    network=network,
                ),
                command=table.command,
                entrypoint=table.entrypoint,
                aliases=tuple(filter(None, [table.hostname, table.container_name, *aliases])),
                healthcheck=table.healthcheck.program if table.healthcheck else None,
                ready_timeout_seconds=table.healthcheck.patience_seconds if table.healthcheck else 120,
                runs_once="service_completed_successfully" in conditions,
            )

    def _service_image(self, table: ServiceTable) -> str | Build:
        if table.build:
            return self._build(table.build)
        return table.image if table.image and table.image != MAIN else self._main_image()

    def _start_order(self) -> list[str]:
        tables = self._compose.services
        for name, table in tables.items():
            for needed in table.depends_on.keys() - (tables.keys() - {MAIN}):
                why = "side services start before main" if needed == MAIN else f"there is no service {needed}"
                self._refuse(f"services.{name}.depends_on", why)
        users = Counter(
            volume
            for table in tables.values()
            for volume in {mount.source for mount in table.volumes if mount.source and not mount.is_bind}
        )
        for volume in (volume for volume, count in users.items() if count > 1):
            self._refuse(f"volumes.{volume}", "services cannot share a volume")
        try:
            order = TopologicalSorter({name: it.depends_on for name, it in tables.items()}).static_order()
            return [name for name in order if name != MAIN]
        except CycleError:
            self._refuse("depends_on", "the services depend on each other in a circle")

    def _uploads(self) -> Iterator[tuple[Path, str]]:
        definition = self._definition
        if definition.folder.is_dir() and not definition.holds_tests and not definition.has_build_files:
            yield definition.folder, "."
        for mount in self.main.volumes:
            if mount.is_bind and mount.target not in _LOG_FOLDERS.values():
                if mount.read_only:
                    self._refuse("services.main.volumes", "a mount is copied in, so it cannot be read-only")
                yield self._admit(mount.source), mount.target


def _check_machine(settings: Environment) -> None:
    if settings.os == "windows":
        raise InputError("it needs a Windows container (environment.os), and sandboxes run Linux")
    if settings.gpus or settings.tpu:
        raise InputError("it needs a GPU or TPU (environment.gpus, environment.tpu), and sandboxes have none")


def _network(table: Networked) -> Network | None:
    if table.allowed_hosts:
        raise InputError('it needs network_mode = "allowlist", and a sandbox has all of the network or none')
    if table.network_mode is None:
        return None
    return "public" if table.network_mode == "public" else "none"


def _baseline(settings: Environment) -> Network:
    return _network(settings) or ("none" if settings.allow_internet is False else "public")


def _healthcheck(service: ServiceTable) -> Healthcheck | None:
    if not (table := service.healthcheck) or not table.program:
        return None
    return Healthcheck(
        command=shlex.join(table.program),
        timeout_sec=table.timeout or 30,
        start_period_sec=table.start_period + table.retries * table.interval,
        start_interval_sec=0.2,
        retries=1,
    )
