"""The shell, Python and YAML examples in the README and the manual."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import typer

from sortline.cli import app
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.orchestration.trials import build_trial_overrides
from sortline.pipeline import paths
from sortline.pipeline.params import Params, apply_override, read_yaml_document, validate_params
from sortline.pipeline.workspace import Workspace
from sortline.project import versions
from sortline.system.servers import find_free_port
from support.helpers import run_command
from support.servers import Broker, Plc, wait_until

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WALKTHROUGH = ROOT / "docs/walkthrough.md"
# tests/browse/test_app.py runs `browse`, and tests/project/test_retraining.py runs `retrain`.
SPECIAL_COMMAND_PATTERN = re.compile(r"^sortline (browse|retrain|compare)|--modbus")
CAMERA_SOURCE_PATTERN = re.compile(r"0|\w+://.*")


def find_code_blocks(language, pages=PAGES):
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def find_commands(pages=PAGES):
    """Return the argv of each distinct shell command, in page order."""
    lines = [
        line for block in find_code_blocks("sh", pages) for line in block.replace("\\\n", " ").splitlines()
    ]
    parsed_lines = (tuple(shlex.split(line, comments=True)) for line in lines)
    return [list(argv) for argv in dict.fromkeys(parsed_lines) if argv]


def is_standalone_command(argv):
    return argv[0] == "sortline" and not SPECIAL_COMMAND_PATTERN.search(" ".join(argv))


COMMANDS = [argv for argv in find_commands() if argv[0] == "sortline"]


@pytest.fixture
def example_project(project, demo_directory):
    """A project with the files that the manual's examples refer to."""
    shutil.copytree(demo_directory, project / "photos")
    shutil.copy(next(demo_directory.rglob("*.jpg")), project / "photo.jpg")
    write_demo_dataset(project / "clip", "belt", 100, seed=1)
    shutil.move(project / "clip/belt.mp4", project)
    return project


@pytest.mark.parametrize("argv", COMMANDS, ids=" ".join)
def test_manual_command_parses_with_valid_settings(argv):
    command, arguments = typer.main.get_command(app), argv[1:]
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    parsed_params = command.make_context(argv[1], arguments).params
    trial_overrides = (
        build_trial_overrides(
            parsed_params["models"] or (), parsed_params["ablation"], parsed_params["vary"] or ()
        )
        if argv[1] == "compare"
        else {"": []}
    )
    for settings in trial_overrides.values():
        document = read_yaml_document(ROOT / paths.PARAMS)
        for setting in [*settings, *(parsed_params.get("settings") or ())]:
            apply_override(document, setting)
        assert validate_params(document, "--set")


def test_manual_standalone_commands_run(example_project):
    substitutions = {"/path/to/photos": "photos", "open": "<b>"}
    for argv in filter(is_standalone_command, find_commands([page for page in PAGES if page != WALKTHROUGH])):
        if argv[1] == "watch" and CAMERA_SOURCE_PATTERN.fullmatch(argv[3]):
            argv[3] = "belt.mp4"
        run_command(*(substitutions.get(argument, argument) for argument in argv), cwd=example_project)
    assert all(
        (example_project / name).exists()
        for name in ("found.json", "seen.mp4", "impurities.json", "nuts/dvc.yaml")
    )


def test_manual_watch_command_runs_with_every_output(example_project, tmp_path):
    (argv,) = (argv for argv in COMMANDS if "--modbus" in argv)
    with Plc() as plc, Broker(tmp_path) as broker:
        substitutions = {
            "0": "belt.mp4",
            "plc:502": plc.address,
            "mqtt://broker/plant/line1": f"{broker.url}/plant/line1",
            "8080": find_free_port(),
        }
        run_command(*(substitutions.get(argument, argument) for argument in argv), cwd=example_project)
        assert wait_until(lambda: broker.events("summary"))
    assert plc.writes
    assert "B 0412" in (example_project / "lots/lots.csv").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("argv", [argv for argv in COMMANDS if argv[1] == "compare"], ids=" ".join)
def test_manual_compare_command_runs(project, argv):
    fast_settings = ["train.steps=2", "anchors.long_side=160", "eed.scenes=4", "evaluate.max_flagged=null"]
    substitutions = {"10,30,100": "5,10,20"}
    run_command(
        *(substitutions.get(argument, argument) for argument in argv),
        *(f"--set={setting}" for setting in fast_settings),
        cwd=project,
    )
    assert list((project / "reports/compare").glob("*.svg"))


def test_walkthrough_commands_run(project):
    """The trained project replaces each training run; the walkthrough benchmark runs those too."""
    retrained_model = onnx.load(project / paths.CHAMPION)
    retrained_model.doc_string = "the night's model"
    onnx.save(retrained_model, project / "night.onnx")
    versions.import_model(Workspace.from_project(project), project / "night.onnx")
    directory = project.parent
    for argv in find_commands([WALKTHROUGH]):
        directory = project if argv[0] == "cd" else directory
        if is_standalone_command(argv):
            extra_arguments = {"demo": ["--photos", 100], "suggest": ["--model", project / paths.CHAMPION]}
            run_command(*argv, *extra_arguments.get(argv[1], []), cwd=directory)
    assert all((project.parent / name).exists() for name in ("herbs/dvc.yaml", "hard", "a copy/seen.mp4"))
    assert (project / paths.CHAMPION).read_bytes() == (project / paths.DETECTOR).read_bytes()


def test_manual_python_examples_run(example_project):
    # The two examples in deployment.md run in tests/inference and tests/registry.
    assert len(find_code_blocks("python")) == len(find_code_blocks("python", [ROOT / "docs/python.md"])) + 2
    code = "\n".join(['frames = ["photo.jpg"]', *find_code_blocks("python", [ROOT / "docs/python.md"])])
    code = code.replace('decisive=["open"]', 'decisive=["<b>"]')
    result = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code], cwd=example_project, capture_output=True, check=True
    )
    assert "黑斑" in result.stdout.decode()
    assert (example_project / "labels.json").exists()


def test_manual_yaml_examples_are_valid(tmp_path):
    for block in find_code_blocks("yaml"):
        (file := tmp_path / "params.yaml").write_text(block, encoding="utf-8")
        assert validate_params(read_yaml_document(file), block).model_fields_set


def test_manual_documents_every_setting_and_has_no_broken_link():
    manual = (ROOT / "docs/parameters.md").read_text(encoding="utf-8")
    for section, settings in Params().model_dump(by_alias=True).items():
        assert [key for key in settings if f"`{section}.{key}`" not in manual] == []
    for page in PAGES:
        for target, heading in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
            file = page.parent / (target or page.name)
            assert file.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ], page.name
