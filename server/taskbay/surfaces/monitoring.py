"""`/healthz` and `/metrics`. A call only adds to a few numbers; the first scrape imports Prometheus."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from mcp.server.context import CallNext, HandlerResult
from starlette.responses import JSONResponse, Response

from taskbay.bay import Bay
from taskbay.surfaces.operator import TOOL_NAMES
from taskbay.surfaces.toolbox import Context

if TYPE_CHECKING:
    from prometheus_client import Metric

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


@dataclass
class _Timings:
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    seconds: float = 0


class Monitor:
    def __init__(self, bay: Bay) -> None:
        self._bay = bay
        self._timings: defaultdict[str, _Timings] = defaultdict(_Timings)
        self._calls: Counter[tuple[str, str]] = Counter()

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
            seconds, name = time.perf_counter() - started, (ctx.params or {}).get("name")
            # Clients and tasks choose the other names, so there is no bound to them.
            tool = name if isinstance(name, str) and name in TOOL_NAMES else "other"
            self._calls[tool, outcome] += 1
            self._timings[tool].counts[bisect_left(_BOUNDS, seconds)] += 1
            self._timings[tool].seconds += seconds

    def health(self) -> Response:
        """Anyone may ask, so it names no path."""
        if error := self._bay.load().write_error:
            return JSONResponse({"status": "failing", "reason": f"the store cannot be written: {error}"}, 503)
        return JSONResponse({"status": "ok"})

    def metrics(self) -> Response:
        from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

        return Response(generate_latest(self), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import ProcessCollector

        yield from self._episode_metrics()
        yield from self._call_metrics()
        yield from ProcessCollector(registry=None).collect()

    def _episode_metrics(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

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

    def _call_metrics(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

        calls = CounterMetricFamily("taskbay_tool_calls", "Tool calls.", labels=["tool", "outcome"])
        for labels, count in self._calls.items():
            calls.add_metric(labels, count)
        latency = HistogramMetricFamily("taskbay_tool_call_seconds", "How long they took.", labels=["tool"])
        for tool, timings in self._timings.items():
            buckets = zip(
                [*(str(float(bound)) for bound in _BOUNDS), "+Inf"], accumulate(timings.counts), strict=True
            )
            latency.add_metric([tool], list(buckets), timings.seconds)
        yield from (calls, latency)
