import csv
import pickle
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from sortline.errors import SortlineError
from sortline.line.outputs.base import OutputContext
from sortline.line.outputs.lots import LotLogOutput
from sortline.line.outputs.totals import compute_wilson_interval
from support.events import join_notices, make_item_event, make_update
from support.servers import wait_until

SPECIAL_LOT_NAME = '=cmd|"/c calc"!A1, ../坚果\n'


def read_rows(csv_path):
    return list(csv.DictReader(csv_path.open(encoding="utf-8-sig", newline=""))) if csv_path.exists() else []


def write_lot_log(directory, lot, *updates):
    with closing(LotLogOutput(directory, lot, OutputContext(is_live=False, fps=10))) as log:
        for update in updates:
            log.send(update)


@given(st.integers(1, 10**6), st.floats(0, 1))
def test_compute_wilson_interval_matches_scipy(trial_count, fraction):
    event_count = round(fraction * trial_count)
    expected = binomtest(event_count, trial_count).proportion_ci(method="wilson")
    assert compute_wilson_interval(event_count, trial_count) == pytest.approx(tuple(expected), abs=1e-4)


def test_lot_log_sums_totals_across_runs_and_hours(tmp_path, monkeypatch):
    lengths = [20.0, 22.0, 27.0]
    measured_events = [
        make_item_event(length_mm=length, width_mm=9, area_mm2=150, truncated=False) for length in lengths
    ]
    truncated_event = make_item_event(
        name="=1+1", reject=True, uncertain=True, length_mm=3, width_mm=2, area_mm2=5, truncated=True
    )
    for hour, lot, updates in [
        (
            "2030-01-01 23:00",
            SPECIAL_LOT_NAME,
            [make_update(*measured_events[:2]), make_update(truncated_event, state="dark")],
        ),
        ("2030-01-02 00:00", None, [make_update(make_item_event())]),
        (
            "2030-01-02 00:00",
            SPECIAL_LOT_NAME,
            [make_update(measured_events[2], make_item_event(event="impurity"))],
        ),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(time, "strftime", lambda _, hour=hour: hour)
            write_lot_log(tmp_path, lot, *updates)
    total_row, defect_row, good_row, unnamed_lot_row, _ = read_rows(tmp_path / "lots.csv")
    assert (total_row["lot"], defect_row["class"], unnamed_lot_row["lot"]) == (
        f"'{SPECIAL_LOT_NAME}",
        "'=1+1",
        "2030-01-02",
    )
    expected = {
        "items": 4,
        "rejected": 1,
        "rejected_percent": 25,
        "rejected_low": 4.559,
        "rejected_high": 69.936,
    }
    expected |= {"uncertain": 1, "measured": 3, "impurities": 1, "fault_seconds": 0.1, "format": 1}
    expected |= {"length_mm_mean": 23, "length_mm_sd": np.std(lengths, ddof=1), "width_mm_sd": 0}
    assert {name: float(total_row[name]) for name in expected} == pytest.approx(expected, abs=1e-3)
    assert (good_row["share_percent"], defect_row["length_mm_mean"]) == ("75.0", "")
    hourly_rows = [
        row
        for csv_path in sorted(tmp_path.glob("hours/*"))
        for row in read_rows(csv_path)
        if row["class"] == "(all)"
    ]
    assert [(row["hour"][-5:], row["items"]) for row in hourly_rows] == [
        ("23:00", "3"),
        ("00:00", "1"),
        ("00:00", "1"),
    ]


LOG_WRITER_SCRIPT = """
import pathlib, pickle, sys, time
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.lots import LotLogOutput
log = LotLogOutput(pathlib.Path(sys.argv[1]), "A", OutputContext(True, 30))
log.send(OutputUpdate(pickle.load(sys.stdin.buffer), None))
while True:
    log.send(OutputUpdate([], None))
    time.sleep(0.05)
"""


@pytest.mark.integration
def test_lot_log_allows_one_writer_and_keeps_totals_after_kill(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", LOG_WRITER_SCRIPT, tmp_path], stdin=subprocess.PIPE
    ) as process:
        try:
            process.stdin.write(pickle.dumps([make_item_event()] * 7))
            process.stdin.close()
            wait_until(lambda: read_rows(tmp_path / "lots.csv"))
            with pytest.raises(SortlineError, match="its own --log"):
                write_lot_log(tmp_path, "B")
        finally:
            process.kill()
    write_lot_log(tmp_path, "A", make_update(make_item_event()))
    assert read_rows(tmp_path / "lots.csv")[0]["items"] == "8"


def test_lot_log_reports_and_retries_when_csv_is_unwritable(tmp_path):
    (tmp_path / "lots.csv").mkdir()
    context = OutputContext(is_live=True, fps=30)
    with closing(LotLogOutput(tmp_path, "A", context)) as log:
        log.send(make_update(make_item_event()))
        wait_until(lambda: "is behind" in join_notices(context))
        (tmp_path / "lots.csv").rmdir()
        wait_until(lambda: not context.errors, lambda: log.send(make_update()))
        assert read_rows(tmp_path / "lots.csv")[0]["items"] == "1"


def test_lot_log_rejects_newer_missing_or_corrupt_database(tmp_path):
    database_path = tmp_path / "totals.sqlite"
    with closing(sqlite3.connect(database_path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SortlineError, match="Upgrade Sortline"):
        write_lot_log(tmp_path, "A")
    database_path.rename(tmp_path / "lots.csv")
    with pytest.raises(SortlineError, match="would be replaced"):
        write_lot_log(tmp_path, "A")
    database_path.write_bytes(b"lot,items\n" * 100)
    with pytest.raises(SortlineError, match="Restore it"):
        write_lot_log(tmp_path, "A")
    assert database_path.read_bytes() == b"lot,items\n" * 100
