"""An inaccessible directory is an error, and never the same as a missing one."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import sortline
from sortline.system.processes import build_environment, find_executable
from support.helpers import set_params, write_files

# root ignores permissions unless it drops these capabilities.
IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
UNPRIVILEGED_PREFIX = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if IS_ROOT else []


@pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX permissions")
@pytest.mark.parametrize(
    ("directory", "arguments"),
    [
        ("datasets/private", ["stage", "scan"]),
        ("datasets/private/corrections/browse", ["stage", "scan"]),
        ("champion", ["registry", "list"]),
        ("models", ["predict", "champion", "../source", "--output", "detections.json"]),
    ],
)
def test_command_fails_when_directory_is_inaccessible(simulated_project, directory, arguments):
    write_files(simulated_project, {"datasets/private/corrections/browse/.keep": ""})
    set_params(simulated_project, "qc.corrections=datasets/private/corrections")
    (simulated_project / directory).chmod(0)
    command = [*UNPRIVILEGED_PREFIX, find_executable("sortline"), *arguments]
    result = subprocess.run(
        command, cwd=simulated_project, env=build_environment(), capture_output=True, encoding="utf-8"
    )
    (simulated_project / directory).chmod(0o755)
    assert result.returncode == 75, result.stderr
    (message,) = result.stderr.splitlines()
    assert directory in message
    assert "Permission denied" in message


@pytest.mark.integration
def test_source_never_calls_path_methods_that_hide_permission_errors():
    calls = [
        f"{file.name}: {ast.unparse(node)}"
        for file in Path(sortline.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in ("exists", "is_file", "is_dir", "isfile", "isdir")
    ]
    # A FiftyOne view, and an os.DirEntry, which raises.
    assert sorted(calls) == [
        "samples.py: dataset.match(F('split') == 'test').exists",
        "source.py: child.is_dir",
    ]
