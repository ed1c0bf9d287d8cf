"""An environment's definition, with its compose file if any, worked out into what a provider starts."""

import os
import posixpath
import shlex
from collections import Counter
from collections.abc import Collection, Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath
from typing import NoReturn

from taskbay.adapters.harbor import compose_file
from taskbay.adapters.harbor.compose_file import BuildTable, ComposeFile, ServiceTable, read_env_file
from taskbay.adapters.harbor.config import MAIN, Environment, HarborOptions, Healthcheck, Networked, Phase
from taskbay.adapters.harbor.folder import COMPOSE_FILE, DOCKERFILE, Definition, TaskFolder
from taskbay.adapters.host_variables import allow_option
from taskbay.model import InputError
from taskbay.sandboxes.base import Build, Network, SandboxSpec, Service
from taskbay.sandboxes.egress.policy import NetworkPhase

_IDLE_COMMANDS = ("sleep infinity", "tail -f /dev/null")
_OUR_FOLDERS = ("/logs", "/tests", "/solution")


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
        self.log_folders = task.log_folders
        self._settings = settings = definition.settings
        self._options = options
        self._path = definition.folder / COMPOSE_FILE
        _check_machine(settings)
        env = options.resolve(settings.env)
        if definition.folder.exists():
            self._admit(definition.folder)
        self._variables = options.host_env() | env
        self._compose, self._unset = ComposeFile(), set[str]()
        if self._path.is_file():
            self._compose, self._unset = self._read_compose()
        self.main = main = self._compose.services.get(MAIN) or ServiceTable()
        self._is_offline = is_offline = self._check_networks() or options.network == "none"
        network = "none" if is_offline else _baseline(settings)
        self.uploads = tuple(self._uploads())
        """Files or folders of the task, each with its place in the sandbox."""
        own = self._spec(MAIN, main, image or self._main_image(), network)
        switches_network = any(_network(phase) not in (None, network) for phase in phases)
        lists_hosts = any(table.allowed_hosts for table in (settings, *phases)) and not is_offline
        self.spec = spec = own.model_copy(
            update={
                "workdir": settings.workdir or own.workdir,
                "env": own.env | env,
                "cpus": own.cpus or settings.cpus,
                "memory_mb": own.memory_mb or settings.memory_mb,
                "switches_network": switches_network and not is_offline,
                "allowed_hosts": settings.allowed_hosts if lists_hosts else None,
                "switches_user": definition is task.environment and any(phase.user for phase in phases),
                "services": tuple(self._services(network)),
                "tmpfs": tuple(map(_runnable_if_ours, own.tmpfs)),
                "writable": self._writable(own),
            }
        )
        if spec.services and spec.switches_network and network == "public":
            self._refuse("services", "side services cannot follow a phase that closes the network")
        command = " ".join(main.command or ()).removeprefix("bash -c ").removeprefix("sh -c ")
        self.command = () if command in _IDLE_COMMANDS else main.command or ()
        """Empty if the main container only has to stay alive."""
        self.healthchecks = tuple(filter(None, [_healthcheck(main), settings.healthcheck]))

    def network(self, table: Networked | None = None, *, is_grading: bool = False) -> NetworkPhase:
        """During the phase of that table. Between phases, and where it names no mode, the baseline holds."""
        if table is None or self._is_offline or not (network := _network(table)):
            return NetworkPhase(self.spec.network, self.spec.allowed_hosts or (), is_grading)
        return NetworkPhase(network, table.allowed_hosts, is_grading)

    def warnings(self) -> Iterator[str]:
        if self._unset:
            names, option = ", ".join(sorted(self._unset)), allow_option(self._unset, self._options.allow_env)
            yield f"{COMPOSE_FILE}: left empty: {names}. To take them from the host, add {option}."

    def can_write(self, path: str) -> bool:
        return not self.spec.read_only or _is_within(path, [*self.spec.writable, *_tmpfs_folders(self.spec)])

    def _spec(self, name: str, table: ServiceTable, image: str | Build, network: Network) -> SandboxSpec:
        """What the agent's service and the side services have in common."""
        volumes = [mount for mount in table.volumes if not mount.is_bind]
        if any(mount.read_only for mount in volumes):
            self._refuse(f"services.{name}.volumes", "a volume cannot be read-only")
        in_memory = [mount.as_tmpfs for mount in volumes if mount.type == "tmpfs"]
        on_disk = [mount.target for mount in volumes if mount.type != "tmpfs"]
        return SandboxSpec(
            image=image,
            workdir=table.working_dir,
            user=table.user,
            env=self._service_env(table),
            cpus=table.limits.cpus,
            memory_mb=table.limits.memory,
            max_processes=table.limits.pids or SandboxSpec.model_fields["max_processes"].default,
            disk_mb=table.storage_opt.size or self._settings.storage_mb,
            platform=table.platform or None,
            cap_drop=table.dropped_capabilities,
            no_new_privileges=any(table.security_opt),
            read_only=table.read_only,
            writable=tuple(on_disk) if table.read_only else (),
            tmpfs=(*table.tmpfs, *in_memory),
            network=network,
        )

    def _writable(self, spec: SandboxSpec) -> tuple[str, ...]:
        """Under `read_only`: volumes, copied mounts, and the folders for logs, tests and the solution."""
        if not spec.read_only:
            return ()
        in_memory = _tmpfs_folders(spec)
        wanted = [*spec.writable, *_OUR_FOLDERS, *self.log_folders]
        for source, target in self.uploads:
            if source.is_dir():
                wanted.append(target)
            elif not _is_within(target, [*wanted, *in_memory]):
                self._refuse("services.main.volumes", "a file cannot be copied into a read_only folder")
        writable: list[str] = []
        for folder in sorted(map(posixpath.normpath, wanted)):
            if not _is_within(folder, [*writable, *in_memory]):
                writable.append(folder)
        return tuple(writable)

    def _read_compose(self) -> tuple[ComposeFile, set[str]]:
        self._admit(self._path)
        if (dotenv := self._definition.folder / ".env").is_file():
            self._variables = read_env_file(self._admit(dotenv), self._variables) | self._variables
        variables = self._variables | self._task.compose_variables(self._definition)
        compose, unset = compose_file.read_compose(self._path, variables)
        services, agents = dict(compose.services), self._task.agent_service
        if agents != MAIN:
            if agents not in services or MAIN in services:
                self._refuse("services", f"the agent's must be named {agents}, and no other {MAIN}")
            services[MAIN] = services.pop(agents)
        return compose.model_copy(update={"services": services}), unset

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
                spec=self._spec(name, table, self._service_image(table), network),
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
                is_main = needed == self._task.agent_service
                why = "side services start before main" if is_main else f"there is no service {needed}"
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
            if mount.is_bind and mount.target not in self.log_folders:
                if mount.read_only:
                    self._refuse("services.main.volumes", "a mount is copied in, so it cannot be read-only")
                yield self._admit(mount.source), mount.target


def _is_within(path: str, folders: Collection[str]) -> bool:
    return any(PurePosixPath(path).is_relative_to(folder) for folder in folders)


def _tmpfs_folders(spec: SandboxSpec) -> list[str]:
    return [entry.partition(":")[0] for entry in spec.tmpfs]


def _runnable_if_ours(tmpfs: str) -> str:
    """By default nothing in a tmpfs may be run, but the tests and the solution have to be."""
    folder, _, options = tmpfs.partition(":")
    if folder not in ("/tests", "/solution"):
        return tmpfs
    kept = [option for option in options.split(",") if option not in ("", "exec", "noexec")]
    return f"{folder}:{','.join([*kept, 'exec'])}"


def _check_machine(settings: Environment) -> None:
    if settings.os == "windows":
        raise InputError("it needs a Windows container (environment.os), and sandboxes run Linux")
    if settings.gpus or settings.tpu:
        raise InputError("it needs a GPU or TPU (environment.gpus, environment.tpu), and sandboxes have none")


def _network(table: Networked) -> Network | None:
    """Hosts are allowed to a sandbox that has no network."""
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
