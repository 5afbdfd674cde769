"""Prometheus metrics of the line, collected on each scrape."""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sortline.line.events import HealthState
from sortline.line.outputs.base import LineOutput, OutputContext
from sortline.line.outputs.page.state import DashboardState
from sortline.line.outputs.totals import ItemCounts


class LineCollector(Collector):
    def __init__(
        self, dashboard: DashboardState, outputs: Sequence[LineOutput], context: OutputContext
    ) -> None:
        self._dashboard = dashboard
        self._outputs = outputs
        self._context = context

    def collect(self) -> Iterator[Metric]:
        dashboard = self._dashboard
        yield CounterMetricFamily("sortline_frames", "Frames looked at.", dashboard.frame_count)
        yield CounterMetricFamily(
            "sortline_dropped_frames", "Frames skipped to keep up.", dashboard.dropped_count
        )
        yield GaugeMetricFamily(
            "sortline_last_frame_timestamp_seconds", "When the last frame came.", dashboard.last_frame_time
        )
        yield CounterMetricFamily("sortline_impurities", "Foreign objects.", dashboard.totals.impurities)
        yield from self._collect_class_metrics()
        reasons = CounterMetricFamily("sortline_reject_reasons", "Rejects by reason.", labels=["reason"])
        for reason, count in dashboard.reason_counts.copy().items():
            reasons.add_metric([reason], count)
        yield reasons
        health = GaugeMetricFamily("sortline_health", "1 for the present state.", labels=["state"])
        status = dashboard.status
        for state in (*get_args(HealthState), "starting", "stalled"):
            health.add_metric([state], state == status)
        yield health
        yield from self._collect_output_metrics()

    def _collect_class_metrics(self) -> Iterator[Metric]:
        """Yield the per-class counters. Each starts at 0, or Prometheus would miss the class's first item."""
        snapshot = self._dashboard.view
        counts_by_class = dict.fromkeys(snapshot.classes if snapshot else (), ItemCounts()) | dict(
            self._dashboard.totals.list_class_counts()
        )
        items = CounterMetricFamily("sortline_items", "Items counted.", labels=["class"])
        rejected = CounterMetricFamily("sortline_rejected_items", "Items to throw out.", labels=["class"])
        uncertain = CounterMetricFamily("sortline_uncertain_items", "Items in doubt.", labels=["class"])
        for name, counts in counts_by_class.items():
            items.add_metric([name], counts.items)
            rejected.add_metric([name], counts.rejected)
            uncertain.add_metric([name], counts.uncertain)
        yield from (items, rejected, uncertain)

    def _collect_output_metrics(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("sortline_output_up", "0 while an output has a fault.", labels=["output"])
        counts = GaugeMetricFamily(
            "sortline_output_events", "The counts in the summary's `outputs`.", labels=["output", "result"]
        )
        for output in self._outputs:
            up.add_metric([output.name], output.name not in self._context.errors)
            for result, count in output.get_counters().items():
                counts.add_metric([output.name, result], count)
        yield from (up, counts)
