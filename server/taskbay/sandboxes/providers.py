"""Providers by name. Each is imported when first asked for."""

from collections.abc import Callable

from taskbay.model import InfraError, InputError, suggest
from taskbay.sandboxes.base import Provider, Sandbox, SandboxSpec, Tenant


def _docker(tenant: Tenant, warm: int) -> Provider:
    from taskbay.sandboxes.docker.provider import DockerProvider

    return DockerProvider(tenant, warm)


def _bubblewrap(tenant: Tenant, warm: int) -> Provider:
    from taskbay.sandboxes.bubblewrap.provider import BubblewrapProvider

    return BubblewrapProvider(tenant)


def _local(tenant: Tenant, warm: int) -> Provider:
    from taskbay.sandboxes.local import LocalProvider

    return LocalProvider(tenant)


def _ray(tenant: Tenant, warm: int) -> Provider:
    from taskbay.sandboxes.ray.provider import RayProvider

    return RayProvider(tenant)


class AutoProvider(Provider):
    """Docker if an engine answers, else bubblewrap. Never `local`, which has no isolation.

    It chooses when first used and keeps to its choice. While neither works, it goes on looking.
    """

    name = "auto"

    def __init__(self, tenant: Tenant, warm: int) -> None:
        super().__init__(tenant)
        self._warm = warm
        self._candidates: list[Provider] = []
        self._chosen: Provider | None = None

    async def resolve(self) -> Provider:
        """Raises an `InfraError` that says what to install."""
        if self._chosen:
            return self._chosen
        self._candidates = self._candidates or [
            make(self.tenant, self._warm) for make in (_docker, _bubblewrap)
        ]
        obstacles = []
        for candidate in self._candidates:
            if not (obstacle := await candidate.obstacle()):
                self._chosen = self._chosen or candidate
                return self._chosen
            obstacles.append(obstacle)
        raise InfraError(
            f"no sandbox is available. First, {obstacles[0]}. Second, {obstacles[1]}. "
            "For tasks and agents that you trust, --sandbox local runs with no isolation"
        )

    async def obstacle(self, spec: SandboxSpec | None = None) -> str | None:
        try:
            return await (await self.resolve()).obstacle(spec)
        except InfraError as error:
            return str(error)

    async def has_image(self, image: str) -> bool:
        return await (await self.resolve()).has_image(image)

    async def start(self, spec: SandboxSpec, progress: Callable[[str], None] | None = None) -> Sandbox:
        return await (await self.resolve()).start(spec, progress)

    async def attach(self, handle: str) -> Sandbox:
        return await (await self.resolve()).attach(handle)

    async def reap(self, is_wanted: Callable[[str, str], bool]) -> int:
        return sum([await provider.reap(is_wanted) for provider in await self._working()])

    async def retry_removals(self) -> None:
        if self._chosen:
            await self._chosen.retry_removals()

    async def clean(self, *, dry_run: bool = False) -> int:
        return sum([await provider.clean(dry_run=dry_run) for provider in await self._working()])

    async def close(self) -> None:
        for candidate in self._candidates:
            await candidate.close()

    async def _working(self) -> list[Provider]:
        """An earlier server may have chosen otherwise."""
        await self.obstacle()
        return [candidate for candidate in self._candidates if not await candidate.obstacle()]


_MAKERS: dict[str, Callable[[Tenant, int], Provider]] = {
    "auto": AutoProvider,
    "docker": _docker,
    "bubblewrap": _bubblewrap,
    "local": _local,
    "ray": _ray,
}
NAMES = tuple(_MAKERS)


def make_provider(name: str, tenant: Tenant, warm: int = 0) -> Provider:
    """`warm` is how many Docker sandboxes to keep ready for each spec in recent use."""
    if name not in _MAKERS:
        raise InputError(f"There is no sandbox {name!r}. {suggest(name, NAMES)}")
    return _MAKERS[name](tenant, warm)
