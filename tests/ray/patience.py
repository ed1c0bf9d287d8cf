"""Limits and waits that a loaded machine does not overrun."""

import math

import anyio

from taskbay.sandboxes.ray import cluster, node, placement

PATIENCE = 180
RAY_LIMITS = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(PATIENCE),
    "RAY_gcs_server_port_wait_time_s": str(PATIENCE),
    "RAY_worker_register_timeout_seconds": str(PATIENCE),
    "RAY_agent_register_timeout_ms": str(PATIENCE * 1000),
    "RAY_health_check_timeout_ms": str(PATIENCE * 1000),
}
# A raylet gives its agents 15 seconds to start, with no setting for it. So a start that fails is made again.
START_TRIES = 4


def be_patient():
    """So that the load decides neither where a sandbox goes, nor when an actor ends."""
    cluster.PROBE_SECONDS = cluster.JOIN_SECONDS = PATIENCE
    placement.SLOW_NODE_SECONDS = placement.PREFERENCE_SECONDS = PATIENCE
    node.IDLE_SECONDS = math.inf


async def until(condition):
    """The first true value of a blocking function."""
    with anyio.fail_after(PATIENCE):
        while not (value := await anyio.to_thread.run_sync(condition)):
            await anyio.sleep(0.2)
    return value
