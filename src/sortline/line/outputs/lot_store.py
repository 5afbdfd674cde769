"""Crash-safe storage of the totals per lot and hour, in an SQLite database."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sortline.errors import SortlineError
from sortline.io.files import check_format_version
from sortline.io.serialization import from_stored_dict, to_stored_dict
from sortline.line.outputs.totals import ItemCounts, LotTotals

LOG_FORMAT_VERSION = 1


class LotPeriod(NamedTuple):
    hour: str  # local time, as "2027-03-01 14:00"
    lot: str


class LotStore:
    """Holds an exclusive lock, because each process would write the CSV files from its own totals."""

    def __init__(self, database_path: Path) -> None:
        database_path.parent.mkdir(parents=True, exist_ok=True)
        self.lots: defaultdict[str, LotTotals] = defaultdict(LotTotals)  # totals at the time of opening
        self.last_hour: str | None = None
        try:
            self._database = sqlite3.connect(database_path, timeout=1, check_same_thread=False)
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            version = self._database.execute("PRAGMA user_version").fetchone()[0]
            check_format_version(version or LOG_FORMAT_VERSION, LOG_FORMAT_VERSION, database_path)
            self._database.executescript(
                f"""
                PRAGMA journal_mode = WAL;
                PRAGMA synchronous = NORMAL;
                PRAGMA user_version = {LOG_FORMAT_VERSION};
                CREATE TABLE IF NOT EXISTS hours (hour TEXT, lot TEXT, totals TEXT, PRIMARY KEY (hour, lot));
                """
            )
            for period, totals in self.read_totals():
                self.lots[period.lot].add(totals)
                self.last_hour = period.hour
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SortlineError(
                    f"Another program is using {database_path}. Give each line its own --log."
                ) from None
            raise SortlineError(
                f"{database_path} cannot be used: {error}. Restore it, or give another --log."
            ) from None

    def read_totals(self, day: str = "") -> Iterator[tuple[LotPeriod, LotTotals]]:
        """Yield the totals of `day` ("YYYY-MM-DD", or "" for all days) in chronological order."""
        query = "SELECT hour, lot, totals FROM hours WHERE hour BETWEEN ? AND ? ORDER BY hour, rowid"
        for hour, lot, totals_json in self._database.execute(query, (day, f"{day}~")):
            yield LotPeriod(hour, lot), _parse_totals(totals_json)

    def add_totals(self, additions: Mapping[LotPeriod, LotTotals]) -> None:
        """Add `additions` to the stored totals in one transaction."""
        with self._database:
            for period, addition in additions.items():
                query = "SELECT totals FROM hours WHERE hour = ? AND lot = ?"
                row = self._database.execute(query, period).fetchone()
                totals = _parse_totals(row[0]) if row else LotTotals()
                totals.add(addition)
                self._database.execute(
                    "INSERT INTO hours VALUES (?, ?, ?) ON CONFLICT (hour, lot) DO UPDATE SET totals = excluded.totals",
                    (*period, json.dumps(to_stored_dict(totals))),
                )

    def close(self) -> None:
        self._database.close()


def _parse_totals(totals_json: str) -> LotTotals:
    stored = json.loads(totals_json)
    return from_stored_dict(
        LotTotals,
        stored | {"classes": {name: ItemCounts(**counts) for name, counts in stored["classes"].items()}},
    )
