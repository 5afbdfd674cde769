"""The benchmark package's imports and command line. No benchmark is run."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]
GROUPS = ("accuracy", "speed", "line", "reliability")
COMMANDS = [
    (group, path.stem.replace("_", "-"))
    for group in GROUPS
    for path in sorted((ROOT / "benchmarks" / group).glob("[a-z]*.py"))
]
IMPORT_SCRIPT = """
import importlib, pkgutil, sys, benchmarks
for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks."):
    importlib.import_module(module.name)
assert "benchmarks.reliability.promotion_gate" in sys.modules
assert not [path for path in sys.path if path.endswith("tests")], sys.path
"""


def run_python(*args):
    return subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, encoding="utf-8")


def test_modules_import_without_side_effects():
    result = run_python("-c", IMPORT_SCRIPT, "--not-an-option")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_help_lists_groups():
    result = run_python("-m", "benchmarks", "--help")
    assert result.returncode == 0, result.stderr
    assert all(group in result.stdout for group in GROUPS)


@pytest.mark.parametrize("group", GROUPS)
def test_group_help_lists_benchmarks_without_importing_numpy(group):
    result = run_python("-X", "importtime", "-m", "benchmarks", group, "--help")
    assert result.returncode == 0, result.stderr
    assert {name for other, name in COMMANDS if other == group} <= set(result.stdout.split())
    assert "numpy" not in result.stderr


@pytest.mark.parametrize(("group", "name"), COMMANDS)
def test_benchmark_help_prints_usage(group, name):
    result = run_python("-m", "benchmarks", group, name, "--help")
    assert result.returncode == 0, result.stderr
    assert f"python -m benchmarks {group} {name}" in result.stdout


def test_edge_benchmark_does_not_import_torch():
    result = run_python("-c", "import sys, benchmarks.reliability.edge; assert 'torch' not in sys.modules")
    assert result.returncode == 0, result.stderr


def test_parser_rejects_unknown_option(tmp_path):
    result = run_python("-m", "benchmarks", "accuracy", "near-duplicates", tmp_path, "--typo")
    assert result.returncode == 2
    assert "unrecognized arguments: --typo" in result.stderr
