"""Finds providers, ours and others' alike, by their entry points. Each is imported when first asked for."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.metadata import EntryPoint, entry_points

from taskbay.model import InfraError, InputError, suggest
from taskbay.sandboxes.base import Progress, Provider, Sandbox, SandboxLostError, SandboxSpec, Tenant

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "taskbay.providers"


def _entry_points() -> dict[str, EntryPoint]:
    """By name. No plug-in takes the place of one of ours."""
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name not in found or entry.value.startswith("taskbay."):
            found[entry.name] = entry
    return found


def __getattr__(name: str) -> tuple[str, ...]:
    """`NAMES` is found when asked for, as the search reads every installed package's metadata."""
    if name != "NAMES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return ("auto", *sorted(_entry_points()))


def make_provider(name: str, tenant: Tenant, warm: int = 0) -> Provider:
    """`warm` is how many sandboxes to keep ready for each spec in recent use. Raises `InputError`."""
    if name == "auto":
        provider: Provider = AutoProvider(tenant)
    elif name in (installed := _entry_points()):
        provider = _load(installed[name], tenant)
    else:
        raise InputError(f"There is no sandbox {name!r}. {suggest(name, ['auto', *installed])}")
    provider.keep_warm(warm)
    return provider


def local_providers(
    tenant: Tenant, on_error: Callable[[str, str], object] = lambda name, error: log.warning("%s", error)
) -> list[Provider]:
    """Those that keep to this machine, in the order of their rank. `on_error` hears of any that is broken."""
    found = []
    for name, entry in _entry_points().items():
        try:
            provider = _load(entry, tenant)
        except InputError as error:
            on_error(name, str(error))
            continue
        if not provider.is_remote:
            found.append(provider)
    return sorted(found, key=lambda provider: -provider.rank)


async def clean_all(providers: Sequence[Provider], *, dry_run: bool) -> int:
    """As `Provider.clean`. A dry run leaves the shared store for each to see, and counts it once."""
    count = sum([await provider.clean(dry_run=dry_run) for provider in providers])
    if not dry_run:
        return count
    shared = [await provider.count_shared() for provider in providers]
    return count - sum(shared) + max(shared, default=0)


def _load(entry: EntryPoint, tenant: Tenant) -> Provider:
    which = f"the sandbox {entry.name!r} ({entry.value})"
    try:
        provider = entry.load()(tenant)
    except (Exception, SystemExit) as error:
        raise InputError(f"{which} cannot be loaded: {type(error).__name__}: {error}") from error
    if not isinstance(provider, Provider):
        raise InputError(f"{which} is not a {Provider.__module__}.Provider")
    provider.name = entry.name
    return provider


class AutoProvider(Provider):
    """The provider of the highest rank that works here. Never one with no isolation.

    It chooses when first used and keeps to its choice. While none works, it goes on looking.
    """

    name = "auto"
    _warm = 0
    _chosen: Provider | None = None

    @cached_property
    def _candidates(self) -> list[Provider]:
        return [each for each in local_providers(self.tenant) if each.rank > 0 and each.isolates]

    def keep_warm(self, count: int) -> None:
        self._warm = count

    async def resolve(self) -> Provider:
        """Raises an `InfraError` that says what to install."""
        if self._chosen:
            return self._chosen
        obstacles = []
        for candidate in self._candidates:
            if obstacle := await candidate.obstacle():
                obstacles.append(obstacle)
                continue
            self._chosen = self._chosen or candidate
            self._chosen.is_automatic = True
            self._chosen.keep_warm(self._warm)
            return self._chosen
        causes = "; ".join(obstacles) or "no provider is registered, so install taskbay again"
        raise InfraError(
            f"no sandbox is available: {causes}. "
            "For tasks and agents that you trust, --sandbox local runs with no isolation"
        )

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        try:
            return await (await self.resolve()).obstacle(spec)
        except InfraError as error:
            return str(error)

    async def has_image(self, image: str) -> bool:
        return await (await self.resolve()).has_image(image)

    async def image_id(self, image: str) -> str | None:
        return await (await self.resolve()).image_id(image)

    async def start(self, spec: SandboxSpec, progress: Progress | None = None) -> Sandbox:
        return await (await self.resolve()).start(spec, progress)

    async def prepare(self, spec: SandboxSpec, progress: Progress | None = None) -> None:
        await (await self.resolve()).prepare(spec, progress)

    async def trim_cache(self, max_bytes: int) -> None:
        await (await self.resolve()).trim_cache(max_bytes)

    async def attach(self, handle: str) -> Sandbox:
        chosen = await self.resolve()
        try:
            return await chosen.attach(handle)
        except SandboxLostError:
            for other in await self._working():
                if other is not chosen and handle in await other.list_handles():
                    return await other.attach(handle)
            raise

    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        return sum([await provider.reap(is_wanted) for provider in await self._working()])

    async def retry_removals(self) -> None:
        if self._chosen:
            await self._chosen.retry_removals()

    async def clean(self, *, dry_run: bool = False) -> int:
        return await clean_all(await self._working(), dry_run=dry_run)

    async def close(self) -> None:
        for candidate in vars(self).get("_candidates", ()):  # Loads none that was never needed.
            await candidate.close()

    async def _working(self) -> list[Provider]:
        """An earlier server may have chosen otherwise."""
        return [candidate for candidate in self._candidates if not await candidate.obstacle()]
