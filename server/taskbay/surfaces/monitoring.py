"""`/healthz` and `/metrics`.

`/healthz` is for readiness and alerts: a restart would lose the writes that wait in memory. It does not ask
the engine, whose death shows as a rise in Unscored episodes.
"""

import time
from collections.abc import Iterator

from mcp.server.context import CallNext, HandlerResult
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.responses import JSONResponse, Response

from taskbay.bay import Bay
from taskbay.surfaces.operator import TOOL_NAMES
from taskbay.surfaces.toolbox import Context

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Monitor:
    def __init__(self, bay: Bay) -> None:
        self._bay = bay
        self._calls = Counter("taskbay_tool_calls", "Tool calls.", ["tool", "outcome"], registry=None)
        self._seconds = Histogram(
            "taskbay_tool_call_seconds", "How long they took.", ["tool"], registry=None, buckets=_BUCKETS
        )

    async def time_call(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Server middleware."""
        if ctx.method != "tools/call":
            return await call_next(ctx)
        started, outcome = time.perf_counter(), "cancelled"
        try:
            result = await call_next(ctx)
            outcome = "error" if isinstance(result, dict) and result.get("isError") else "ok"
            return result
        except Exception:
            outcome = "error"
            raise
        finally:
            name = (ctx.params or {}).get("name")
            # Clients and tasks choose the other names, so there is no bound to them.
            tool = name if name in TOOL_NAMES else "other"
            self._calls.labels(tool, outcome).inc()
            self._seconds.labels(tool).observe(time.perf_counter() - started)

    def health(self) -> Response:
        """Anyone may ask, so it names no path."""
        if error := self._bay.load().write_error:
            return JSONResponse({"status": "failing", "reason": f"the store cannot be written: {error}"}, 503)
        return JSONResponse({"status": "ok"})

    def metrics(self) -> Response:
        return Response(generate_latest(self), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        load = self._bay.load()
        now = GaugeMetricFamily("taskbay_episodes", "Open episodes.", labels=["status"])
        for status, count in load.open.items():
            now.add_metric([status], count)
        ended = CounterMetricFamily("taskbay_episodes_ended", "Episodes that have ended.", labels=["status"])
        for status, count in load.ended.items():
            ended.add_metric([status], count)
        yield from (now, ended)
        for name, meaning, value in [
            ("sandboxes", "Episodes that hold sandboxes.", load.sandboxes),
            ("sandboxes_limit", "Episodes that may hold sandboxes.", load.max_sandboxes),
            ("queued", "Episodes that wait for a sandbox.", load.queued),
            ("store_pending_writes", "Writes that are not committed yet.", load.pending_writes),
            ("store_failing", "1 while the store cannot be written.", bool(load.write_error)),
        ]:
            yield GaugeMetricFamily(f"taskbay_{name}", meaning, value)
        for metric in (*self._calls.collect(), *self._seconds.collect()):
            # The library's switch for these series would hold for the whole process.
            metric.samples = [sample for sample in metric.samples if not sample.name.endswith("_created")]
            yield metric
        yield from ProcessCollector(registry=None).collect()
