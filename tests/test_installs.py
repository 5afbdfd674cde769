"""The wheels of the full install and the edge install."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from sortline.project.template import TEMPLATE_FILES
from sortline.registry.runs import MODEL_PACKAGES
from support.helpers import run_command

ROOT = Path(__file__).parents[1]
IMAGE_DIRECTORY = "datasets/photos/first/images"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The directory of each extracted wheel."""
    directories = {}
    for name, source in (("full", ROOT), ("edge", ROOT / "edge")):
        build_directory = tmp_path_factory.mktemp(name)
        command = [
            sys.executable,
            "-m",
            "hatchling",
            "build",
            "--target",
            "wheel",
            "--directory",
            build_directory,
        ]
        subprocess.run(command, cwd=source, check=True, capture_output=True)
        directories[name] = build_directory / "site"
        with zipfile.ZipFile(next(build_directory.glob("*.whl"))) as wheel:
            wheel.extractall(directories[name])
    return directories


def read_metadata(directory):
    return Distribution.at(next(directory.glob("*.dist-info")))


def collect_dependencies(package):
    """Return the installed transitive dependencies of `package`, without extras."""
    dependencies = {}
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            dependency = distribution(requirement.name)
            dependencies |= {canonicalize_name(dependency.name): dependency} | collect_dependencies(
                dependency
            )
    return dependencies


@pytest.fixture(scope="module")
def edge_cli(wheels, tmp_path_factory):
    """A function that runs `sortline` with only the edge wheel and its dependencies importable."""
    site = tmp_path_factory.mktemp("packages")
    for package in collect_dependencies(read_metadata(wheels["edge"])).values():
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (wheels["edge"], site)))}

    def run_cli(directory, *arguments):
        command = [sys.executable, "-S", "-c", "from sortline.cli import main; main()", *map(str, arguments)]
        return subprocess.run(
            command, cwd=directory, env=environment, capture_output=True, encoding="utf-8", check=False
        )

    return run_cli


@pytest.mark.integration
def test_full_and_edge_wheels_contain_same_files(wheels):
    full, edge = (
        {
            path.relative_to(directory).as_posix()
            for path in directory.glob("sortline/**/*")
            if path.suffix != ".pyc" and path.is_file()
        }
        for directory in wheels.values()
    )
    assert full == edge >= {f"sortline/template/{name}" for name in TEMPLATE_FILES}
    full, edge = map(read_metadata, wheels.values())
    assert (edge.name, edge.version) == (full.name, f"{full.version}+edge")
    assert set(edge.requires) < set(full.requires)
    assert set(MODEL_PACKAGES) <= set(collect_dependencies(edge))
    assert not set(collect_dependencies(edge)) & {"torch", "dvc", "mlflow", "fiftyone", "prefect"}


def test_edge_install_runs_predict_and_watch(edge_cli, project):
    for arguments in (
        ("predict", "champion", IMAGE_DIRECTORY, "--output", "predictions"),
        ("watch", "champion", IMAGE_DIRECTORY, "--video", "annotated.mp4"),
    ):
        result = edge_cli(project, *arguments, "--runtime", "openvino")
        assert result.returncode == 0, result.stderr
    assert json.loads((project / "predictions/detections.json").read_bytes())["annotations"]
    assert json.loads(result.stdout.splitlines()[-1])["frames"] == len(
        list((project / IMAGE_DIRECTORY).iterdir())
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ("predict", "3", IMAGE_DIRECTORY, "--output", "x.json"),
        ("fit-impurities", "champion", IMAGE_DIRECTORY),
        ("registry", "list"),
    ],
)
def test_edge_install_suggests_full_install_when_command_is_unavailable(edge_cli, trained_project, arguments):
    result = edge_cli(trained_project, *arguments)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "pip install ." in result.stderr


def test_constraints_pin_every_dependency():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): version for name, version in pins.items()}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for text in sum(project["optional-dependencies"].values(), project["dependencies"]):
        requirement = Requirement(text)
        assert (
            requirement.name == "sortline"
            or pins[canonicalize_name(requirement.name)] in requirement.specifier
        )


@pytest.mark.integration
def test_python_version_is_consistent_in_all_files(wheels):
    version = (ROOT / ".python-version").read_text("utf-8").strip()
    major, minor = map(int, version.split("."))
    for package in map(read_metadata, wheels.values()):
        candidates = [f"{major}.{minor + offset}.1" for offset in (-1, 0, 1)]
        assert list(SpecifierSet(package.metadata["Requires-Python"]).filter(candidates)) == [f"{version}.1"]
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]
    assert (tools["ruff"]["target-version"], tools["mypy"]["python_version"]) == (
        f"py{major}{minor}",
        version,
    )


@pytest.mark.integration
def test_make_stops_before_installing_when_python_version_differs(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n", encoding="utf-8")
    result = subprocess.run(["make", "run"], cwd=tmp_path, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode
    assert "Sortline needs Python 3.99" in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.integration
def test_cli_prints_version_short_help_and_completions():
    assert run_command("sortline", "--version").stdout == f"sortline {distribution('sortline').version}\n"
    assert run_command("sortline", "registry", "list", "-h").stdout.startswith(
        "Usage: sortline registry list"
    )
    environment = {"_SORTLINE_COMPLETE": "complete_bash", "COMP_WORDS": "sortline reg", "COMP_CWORD": "1"}
    assert run_command("sortline", env=environment).stdout.split() == ["registry"]


@pytest.mark.integration
def test_manual_installs_only_existing_paths_and_extras(wheels):
    manual = (ROOT / "docs/install.md").read_text("utf-8")
    targets = re.findall(r'pip (?:install|wheel)[^`\n]* "?(\.[/\w]*)(?:\[(\w+)\])?"?`', manual)
    assert {".", "./edge"} == {path for path, _ in targets}
    for path, extra in targets:
        package = read_metadata(wheels["full" if path == "." else "edge"])
        assert not extra or extra in package.metadata.get_all("Provides-Extra")
