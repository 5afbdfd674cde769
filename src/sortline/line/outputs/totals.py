"""Item counts and size statistics that can be summed across hours and runs."""

import math
from dataclasses import dataclass, field
from typing import ClassVar

from sortline.inference.measurement import SIZE_NAMES
from sortline.line.events import ItemEvent, LineEvent

Z_95 = 1.96


@dataclass
class ItemCounts:
    items: int = 0
    rejected: int = 0
    uncertain: int = 0
    measured: int = 0
    size_sums: list[float] = field(default_factory=lambda: [0.0] * len(SIZE_NAMES))
    size_squares: list[float] = field(default_factory=lambda: [0.0] * len(SIZE_NAMES))

    def count_event(self, event: ItemEvent) -> None:
        self.items += 1
        self.rejected += event["reject"]
        self.uncertain += event["uncertain"]
        if "length_mm" in event and not event["truncated"]:
            self.measured += 1
            for index, name in enumerate(SIZE_NAMES):
                self.size_sums[index] += event[name]
                self.size_squares[index] += event[name] ** 2

    def add(self, other: ItemCounts) -> None:
        self.items += other.items
        self.rejected += other.rejected
        self.uncertain += other.uncertain
        self.measured += other.measured
        for index in range(len(SIZE_NAMES)):
            self.size_sums[index] += other.size_sums[index]
            self.size_squares[index] += other.size_squares[index]

    def compute_size_statistics(self) -> list[tuple[float | None, float | None]]:
        """Return the mean and sample standard deviation for each of `SIZE_NAMES`; None with too few items."""
        count = self.measured
        return [
            (
                total / count if count else None,
                math.sqrt(max(squares - total**2 / count, 0) / (count - 1)) if count > 1 else None,
            )
            for total, squares in zip(self.size_sums, self.size_squares, strict=True)
        ]


@dataclass
class LotTotals:
    classes: dict[str, ItemCounts] = field(default_factory=dict)
    impurities: int = 0
    alarm_seconds: float = 0.0  # time with a health state other than "ok"

    STORED_NAMES: ClassVar = {"alarm_seconds": "fault_seconds"}

    def count_event(self, event: LineEvent) -> None:
        if event["event"] == "item":
            self._get_class_counts(event["class"]).count_event(event)
        elif event["event"] == "impurity":
            self.impurities += 1

    def add(self, other: LotTotals) -> None:
        for name, counts in other.list_class_counts():
            self._get_class_counts(name).add(counts)
        self.impurities += other.impurities
        self.alarm_seconds += other.alarm_seconds

    def list_class_counts(self) -> list[tuple[str, ItemCounts]]:
        """Return (class name, counts) pairs sorted by name. Safe while another thread updates the counts."""
        return sorted(self.classes.copy().items())

    def sum_classes(self) -> ItemCounts:
        overall_counts = ItemCounts()
        for _, counts in self.list_class_counts():
            overall_counts.add(counts)
        return overall_counts

    def _get_class_counts(self, name: str) -> ItemCounts:
        return self.classes.setdefault(name, ItemCounts())


def compute_wilson_interval(event_count: int, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a proportion.

    Unlike the normal approximation, it is valid for rare defects and small lots.
    """
    center = event_count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(event_count * (trial_count - event_count) / trial_count + Z_95**2 / 4)
    return max(center - half_width, 0) / (trial_count + Z_95**2), min(
        (center + half_width) / (trial_count + Z_95**2), 1
    )
