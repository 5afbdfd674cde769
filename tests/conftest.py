import compileall
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import sortline.models
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.project.init import init_project
from sortline.system.logs import configure_logging
from sortline.system.memory import configure_garbage_collector
from support.helpers import SPECIAL_CLASS_NAMES, commit_all, require_program, run_command
from support.simulation import SimulatedModel, make_project, run_simulated_pipeline, write_frames

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Two workers share the CPUs; the busy-waiting OpenMP threads of one would starve the other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in (
    "MLFLOW_TRACKING_URI",
    "PREFECT_API_URL",
    "PREFECT_HOME",
    "FIFTYONE_DATABASE_URI",
    "SORTLINE_WEBHOOK",
    "DVC_ROOT",
):
    os.environ.pop(name, None)

INTEGRATION_FIXTURES = {"demo_directory", "project_with_champion", "browser"}
FAST_SETTINGS = [
    "train.steps=70",
    "anchors.long_side=320",
    "anchors.grader=32",
    "anchors.measure=false",
    "scan.settle_seconds=0",
    "evaluate.resamples=200",
    "evaluate.dinov2=false",
    "export.max_loss=null",
]


def pytest_configure():
    configure_garbage_collector()
    configure_logging()
    # Precompile, as pip does. With PYTHONDONTWRITEBYTECODE, every subprocess would otherwise recompile the package.
    compileall.compile_dir(Path(sortline.__file__).parent, quiet=2)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    """Mark the tests that use an expensive fixture, and order the files.

    Files that need the trained project come first, so that one worker trains it while the other has work.
    """
    for item in items:
        if INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.integration)
    priority_files = {item.path for item in items if "trained_project" in item.fixturenames}
    items.sort(key=lambda item: item.path not in priority_files)


def get_shared_directory(tmp_path_factory, name, populate):
    """Return a directory that all xdist workers share. The first caller runs `populate(directory)`."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(directory.with_name(f"{name}.lock")):
        if not directory.exists():
            populate(directory)
    return directory


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    def write_demo(directory):
        write_demo_dataset(directory / "photos", image_count=36, second_labels_directory=directory / "second")

    return get_shared_directory(tmp_path_factory, "demo", write_demo) / "photos"


@pytest.fixture(scope="session")
def trained_project(demo_directory, tmp_path_factory):
    """A project after a real `dvc repro`, with its own copy of the images. Do not modify it."""
    return get_shared_directory(
        tmp_path_factory, "nuts 坚果 [1]", lambda project: train_project(project, demo_directory)
    )


def train_project(project, demo_directory):
    source = shutil.copytree(demo_directory, project.with_name("source") / "first")
    (source / "classes.txt").write_text("\n".join(SPECIAL_CLASS_NAMES), encoding="utf-8")
    init_project(project, source.parent, copy=True, settings=[*FAST_SETTINGS, "evaluate.reject=<b>"])
    run_command("dvc", "repro", cwd=project)
    commit_all(project, "First run")


@pytest.fixture
def project(trained_project, tmp_path):
    """A modifiable copy of the trained project."""
    return shutil.copytree(trained_project, tmp_path / "a copy")


@pytest.fixture(scope="session")
def project_with_champion(tmp_path_factory):
    def create_project(directory):
        write_frames(directory / "source/first", 70, seed=0)
        make_project(directory / "project", directory / "source", "ingest.source=../source")
        assert run_simulated_pipeline(directory / "project", SimulatedModel(0.7)).outcome == "promoted"

    return get_shared_directory(tmp_path_factory, "plant", create_project)


@pytest.fixture
def simulated_project(project_with_champion, tmp_path):
    """A simulated project whose champion, version 1, has 70% accuracy. Its images are in ../source."""
    return shutil.copytree(project_with_champion, tmp_path, dirs_exist_ok=True) / "project"


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome")
        path = next(filter(None, map(shutil.which, names)), playwright.chromium.executable_path)
        require_program(Path(path).exists(), "Chromium")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def default_sighup_in_children():
    """Under `nohup`, child processes inherit an ignored SIGHUP. They do not inherit a handler."""
    previous_handler = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, previous_handler)
