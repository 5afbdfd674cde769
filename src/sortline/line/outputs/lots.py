"""The lot log: totals that are saved continuously, and CSV files that are generated from them."""

import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from sortline.errors import SortlineError
from sortline.inference.measurement import SIZE_NAMES
from sortline.io.csv_files import write_csv
from sortline.io.files import is_regular_file, path_exists
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.lot_store import LOG_FORMAT_VERSION, LotPeriod, LotStore
from sortline.line.outputs.totals import ItemCounts, LotTotals, compute_wilson_interval
from sortline.line.outputs.worker import OutputWorker

STORE_FILE = "totals.sqlite"
LOTS_CSV = "lots.csv"
HOURS_DIRECTORY = "hours"
ALL_CLASSES = "(all)"
SAVE_INTERVAL_SECONDS = 0.2
CSV_INTERVAL_SECONDS = 1.0
ROWS_PER_SECOND = 1000  # a larger CSV file is rewritten less often
MAX_PENDING_SAVES = 18_000  # one hour of saves
CSV_COLUMNS = (
    "class",
    "items",
    *(f"share_{part}" for part in ("percent", "low", "high")),
    "rejected",
    *(f"rejected_{part}" for part in ("percent", "low", "high")),
    "uncertain",
    "measured",
    *(f"{name}_{part}" for name in SIZE_NAMES for part in ("mean", "sd")),
    "impurities",
    "fault_seconds",
    "format",
)

type LotRow = list[object]


class LotLogOutput:
    """If `lot` is None, each day is a lot."""

    name = "log"

    def __init__(self, directory: Path, lot: str | None, context: OutputContext) -> None:
        if is_regular_file(directory / LOTS_CSV) and not path_exists(directory / STORE_FILE):
            raise SortlineError(
                f"{directory / LOTS_CSV} would be replaced, as it has no {STORE_FILE} beside it. "
                "Move it away, or give another --log."
            )
        self._directory = directory
        self._lot = lot and lot.encode(errors="backslashreplace").decode()  # argv may not be valid UTF-8
        self._context = context
        self._store = LotStore(directory / STORE_FILE)
        self._lots = self._store.lots
        # After a crash, the last day's CSV file may be stale.
        self._stale_days = {_extract_date(self._store.last_hour)} if self._store.last_hour else set()
        self._lot_rows: dict[str, list[LotRow]] = {}
        self._batch = LotTotals()
        self._unsaved: defaultdict[LotPeriod, LotTotals] = defaultdict(LotTotals)
        self._last_update_time: float | None = None
        self._next_save_time = 0.0
        self._next_csv_time = 0.0
        self._worker = OutputWorker(self._save_batch, MAX_PENDING_SAVES, context)

    def get_current_lot(self) -> tuple[str, LotTotals]:
        """Return the current lot's name and totals, including those of previous runs."""
        lot = self._get_current_period().lot
        return lot, self._lots.get(lot) or LotTotals()

    def send(self, update: OutputUpdate) -> None:
        for event in update.events:
            self._batch.count_event(event)
        now = time.monotonic()
        if update.state != "ok" and self._context.is_live:
            self._batch.alarm_seconds += now - (self._last_update_time or now)
        elif update.state != "ok":
            self._batch.alarm_seconds += 1 / self._context.fps
        self._last_update_time = now
        if now >= self._next_save_time:
            self._next_save_time = now + SAVE_INTERVAL_SECONDS
            self._enqueue_batch()

    def get_counters(self) -> dict[str, int]:
        unsaved_totals = self._unsaved.copy().values() if self.name in self._context.errors else ()
        return {"unsaved": sum(totals.sum_classes().items for totals in unsaved_totals)}

    def close(self) -> None:
        self._enqueue_batch()
        if self._worker.close():
            self._flush_totals(include_csv=True)
            self._store.close()

    def _get_current_period(self) -> LotPeriod:
        hour = time.strftime("%Y-%m-%d %H:00")
        return LotPeriod(hour, self._lot or _extract_date(hour))

    def _enqueue_batch(self) -> None:
        self._worker.put((self._get_current_period(), self._batch))
        self._batch = LotTotals()

    def _save_batch(self, job: tuple[LotPeriod, LotTotals]) -> None:
        period, batch = job
        if batch != LotTotals() or period.lot not in self._lots:
            self._unsaved[period].add(batch)
            self._lots[period.lot].add(batch)
            self._lot_rows.pop(period.lot, None)
            self._stale_days.add(_extract_date(period.hour))
        self._flush_totals(include_csv=time.monotonic() >= self._next_csv_time)

    def _flush_totals(self, include_csv: bool) -> None:
        """Write the unsaved totals. A full disk or a locked CSV file is reported, and retried on the next call."""
        try:
            self._store.add_totals(self._unsaved)
            self._unsaved.clear()
            if include_csv and self._stale_days:
                self._write_csv_files()
                self._context.clear_error(self.name, f"The log in {self._directory} is up to date again.")
        except (OSError, sqlite3.Error) as error:
            reason = getattr(error, "strerror", error)
            self._context.report_error(
                self.name,
                f"The log in {self._directory} is behind: {reason}. Check the disk, and close its sheets.",
            )

    def _write_csv_files(self) -> None:
        for lot in self._lots.keys() - self._lot_rows.keys():
            self._lot_rows[lot] = [[lot, *row] for row in _build_rows(self._lots[lot])]
        lot_rows = [row for lot in self._lots for row in self._lot_rows[lot]]
        self._next_csv_time = time.monotonic() + max(CSV_INTERVAL_SECONDS, len(lot_rows) / ROWS_PER_SECOND)
        write_csv(self._directory / LOTS_CSV, ("lot", *CSV_COLUMNS), lot_rows)
        for day in self._stale_days:
            hour_rows = (
                [*period, *row]
                for period, totals in self._store.read_totals(day)
                for row in _build_rows(totals)
            )
            write_csv(
                self._directory / HOURS_DIRECTORY / f"{day}.csv", ("hour", "lot", *CSV_COLUMNS), hour_rows
            )
        self._stale_days.clear()


def _extract_date(hour: str) -> str:
    return hour.partition(" ")[0]


def _build_rows(totals: LotTotals) -> Iterator[LotRow]:
    overall_counts = totals.sum_classes()
    yield [
        ALL_CLASSES,
        *_build_cells(overall_counts, 0),
        totals.impurities,
        round(totals.alarm_seconds, 1),
        LOG_FORMAT_VERSION,
    ]
    for name, counts in totals.list_class_counts():
        yield [name, *_build_cells(counts, overall_counts.items), None, None, LOG_FORMAT_VERSION]


def _build_cells(counts: ItemCounts, total_count: int) -> LotRow:
    return [
        counts.items,
        *_compute_percentages(counts.items, total_count),
        counts.rejected,
        *_compute_percentages(counts.rejected, counts.items),
        counts.uncertain,
        counts.measured,
        *(
            None if value is None else round(value, 3)
            for pair in counts.compute_size_statistics()
            for value in pair
        ),
    ]


def _compute_percentages(event_count: int, trial_count: int) -> LotRow:
    if not trial_count:
        return [None] * 3
    return [
        round(100 * fraction, 3)
        for fraction in (event_count / trial_count, *compute_wilson_interval(event_count, trial_count))
    ]
