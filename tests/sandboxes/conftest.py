import pytest
from filelock import FileLock

from taskbay.sandboxes.archives import pack_folder
from taskbay.sandboxes.base import SandboxSpec, Tenant
from taskbay.sandboxes.lease import Lease
from taskbay.sandboxes.providers import make_provider
from tests.support import machine

BUSYBOX_IMAGE = "taskbay-test/busybox:1"


@pytest.fixture(scope="session")
def busybox_root(tmp_path_factory):
    return machine.busybox_rootfs(tmp_path_factory.mktemp("busybox"))


@pytest.fixture(scope="session")
def busybox_image(busybox_root):
    engine = machine.engine()
    with FileLock(machine.CACHE / "busybox-image.lock"):
        if not engine.images.list(BUSYBOX_IMAGE):
            engine.api.import_image_from_data(pack_folder(busybox_root), *BUSYBOX_IMAGE.split(":"))
    return BUSYBOX_IMAGE


@pytest.fixture
async def open_provider(home):
    """Makes providers by name, and afterwards removes whatever they made."""
    providers = []

    def make(name, **options):
        providers.append(make_provider(name, Tenant(home, "test"), **options))
        return providers[-1]

    yield make
    for provider in providers:
        if not await provider.obstacle():
            await provider.reap(lambda server, handle: False)
            await provider.clean()
        await provider.close()


@pytest.fixture
def docker(open_provider):
    machine.engine()
    return open_provider("docker")


@pytest.fixture
async def start(docker, busybox_image):
    """Starts a Docker sandbox from the fields of a spec."""
    async with Lease(docker) as lease:
        yield lambda **fields: lease.start(
            SandboxSpec(**{"image": busybox_image, "workdir": "/work", **fields})
        )
