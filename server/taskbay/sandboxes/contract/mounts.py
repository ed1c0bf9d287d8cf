"""Checks of a folder of the server's that sandboxes can read."""

from pathlib import Path

from taskbay.sandboxes.base import Mount, Provider, SandboxSpec
from taskbay.sandboxes.contract.fixtures import PATIENCE, Fixtures, Start, output


class MountChecks(Fixtures):
    async def test_a_mount_is_shared_but_cannot_be_changed(
        self, provider: Provider, image: str, start: Start, tmp_path: Path
    ) -> None:
        (folder := tmp_path / "an agent").mkdir()
        (folder / "ballast").write_bytes(b"x" * 5_000_000)
        (folder / "program").write_text("#!/bin/sh\necho sound\n")
        (folder / "program").chmod(0o755)
        (folder / "link").symlink_to("program")
        mounts = [Mount(source=folder, target="/opt/taskbay/an agent", key=str(tmp_path))]
        if "mounts" not in provider.features:
            assert await provider.obstacle(SandboxSpec(image=image, mounts=tuple(mounts)))
            return
        first = await start(mounts=mounts, setup="touch set-up")
        await first.run("cd /opt/taskbay/an*; echo echo altered > program; rm link", timeout=PATIENCE)
        others = await first.fork(1) if "forks" in provider.features else []
        try:
            for sandbox in (first, await start(mounts=mounts), *others):
                assert await output(sandbox, "'/opt/taskbay/an agent/link'") == "sound\n"
                assert (await sandbox.written_bytes() or 0) < 1_000_000
        finally:
            for fork in others:
                await fork.close()
        assert not (await (await start(setup="touch set-up")).run("ls /opt/taskbay", timeout=PATIENCE)).ok
