"""A container's use of disk and processor, as its engine tells it. Each function runs in `Engine.call`."""

from typing import TYPE_CHECKING

from taskbay.sandboxes.archives import pack
from taskbay.sandboxes.base import CpuUse
from taskbay.sandboxes.usage import FILE_BYTES

if TYPE_CHECKING:
    from docker import APIClient


def written_bytes(api: "APIClient", label: str) -> int:
    """By the containers with that label, in their own layers and in their volumes."""
    total = 0
    volumes = set()
    for container in api.containers(all=True, size=True, filters={"label": label}):
        files = api.diff(container["Id"]) or ()
        total += max(container.get("SizeRw", 0), len(files) * FILE_BYTES)
        volumes |= {mount.get("Name") for mount in container["Mounts"]}
    if volumes:
        total += sum(each["UsageData"]["Size"] for each in api.df()["Volumes"] if each["Name"] in volumes)
    return total


def is_full(api: "APIClient", container: str) -> bool:
    """Has the engine try a write."""
    from docker.errors import APIError

    try:
        api.put_archive(container, "/", pack({".taskbay-probe": bytes(2**20)}))
    except APIError as error:
        return "no space left" in str(error).lower()
    return False


def cpu_use(api: "APIClient", container: str) -> CpuUse:
    nanoseconds = api.stats(container, stream=False, one_shot=True)["cpu_stats"]["cpu_usage"]["total_usage"]
    threads = api.top(container, "-eLo pid,stat")["Processes"] or ()
    return CpuUse(nanoseconds / 1e9, any(status[0] in "RD" for _, status in threads))
