"""Common options, measurement of a command's time and memory, and JSON output."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from sortline.system.processes import build_environment, find_executable


@dataclass(frozen=True)
class CommandResult:
    seconds: float  # wall-clock time
    cpu_seconds: float  # user and system time, including child processes
    peak_gb: float  # resident memory of the command and all its children together
    output: str  # standard output and standard error


def resolve_path(value: str) -> Path:
    return Path(value).resolve()


def add_common_arguments(parser: ArgumentParser, *, data: bool = True, settings: bool = False) -> None:
    """Add `--work`, the positional data directory if `data`, and `--set` if `settings`."""
    if data:
        parser.add_argument(
            "data", type=resolve_path, help="a directory for each dataset, and splits/NAME.csv"
        )
    parser.add_argument("--work", type=Path, help="keep the projects here, and reuse them in later runs")
    if settings:
        parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


def create_work_directory(path: Path | None) -> Path:
    """Create `path`, or a temporary directory if it is None, and return the absolute path."""
    directory = (path or Path(tempfile.mkdtemp(prefix="sortline-bench-"))).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def import_test_support(name: str) -> ModuleType:
    """Import `tests/support/<name>.py`, after adding `tests` to `sys.path`."""
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    return importlib.import_module(f"support.{name}")


def measure_command(program: str, *args: object, cwd: Path | None = None) -> CommandResult:
    """Run `program` with `args`, sampling its memory every 0.25 s. Exit with its output if it fails."""
    peak_bytes = 0
    start_time, start_cpu_time = time.perf_counter(), sum(os.times()[2:4])
    with tempfile.TemporaryFile() as log:
        command = [find_executable(program), *map(str, args)]
        process = psutil.Popen(
            command, cwd=cwd, env=build_environment(), stdout=log, stderr=subprocess.STDOUT
        )
        while True:
            with suppress(psutil.TimeoutExpired):
                exit_code = process.wait(0.25)
                break
            with suppress(psutil.Error):
                process_tree = [process, *process.children(True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read().decode()
    if exit_code:
        raise SystemExit(f"{command} failed with exit code {exit_code}:\n{output}")
    return CommandResult(seconds, sum(os.times()[2:4]) - start_cpu_time, peak_bytes / 1e9, output)


def run_json_command(*args: object, cwd: Path) -> Any:
    """Run `sortline` with `args` and `--json`, and return the parsed output."""
    return json.loads(measure_command("sortline", *args, "--json", cwd=cwd).output)


def run_watch(*args: object) -> dict[str, Any]:
    """Run `sortline watch` with `args`, and return its summary event."""
    return json.loads(measure_command("sortline", "watch", *args).output.splitlines()[-1])


def print_metrics(**metrics: Any) -> None:
    """Print `metrics` as one line of JSON, with floats rounded to three decimals."""
    rounded = {
        name: round(value, 3) if isinstance(value, float) else value for name, value in metrics.items()
    }
    print(json.dumps(rounded), flush=True)
