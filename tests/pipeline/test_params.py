import pytest

from sortline.errors import SortlineError
from sortline.pipeline.fingerprints import PACKAGE_DIRECTORY, find_dependency_files
from sortline.pipeline.params import Params, load_params, read_yaml_document
from sortline.project.init import find_template_directory
from support.helpers import write_files


def test_params_template_lists_every_setting_at_its_default():
    assert read_yaml_document(find_template_directory() / "params.yaml") == {
        "format": 2
    } | Params().model_dump(by_alias=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  minuts: 3", "line 2: train.minuts is not a setting. Did you mean 'minutes'"),
        ("format: 3\nnew: 1", "is in format 3, and this Sortline reads"),
        ("trian: {}", "Did you mean 'train'"),
        (
            "train:\n  seed: 1\n  model: sortnte",
            "line 3: train.model cannot be 'sortnte'. Did you mean 'sortnet'",
        ),
        ("train:\n  minutes: -1", "train.minutes cannot be -1"),
        ("train:\n  minutes: .nan", "train.minutes cannot be nan"),
        ("train:\n  steps: yes", "train.steps cannot be"),
        ("split:\n  group: '(a'", "not a regular expression"),
        ("evaluate:\n  max_passed: 0.01", "evaluate.reject"),
        ("train:\n\tseed: 1", "line 2: this is not valid YAML"),
        ("train: 3", "must hold"),
    ],
)
def test_load_params_reports_invalid_setting_with_line_number(tmp_path, text, message):
    with pytest.raises(SortlineError, match=message):
        load_params(write_files(tmp_path, {"params.yaml": text}) / "params.yaml")


def test_load_params_normalizes_handwritten_values(tmp_path):
    text = "\ufefftrain:\r\n  model: SortNet\r\n  pretrained: 'False'\r\ningest:\r\n  rename: {0: closed}\r\n  ignore:\r\nevaluate: {reject: 1}\r\nqc:\r\n"
    params = load_params(write_files(tmp_path, {"params.yaml": text}) / "params.yaml")
    assert (params.train.model, params.train.pretrained) == ("sortnet", False)
    assert (params.ingest.rename, params.ingest.ignore, params.evaluate.reject) == (
        {"0": "closed"},
        [],
        ["1"],
    )


def test_find_dependency_files_returns_only_code_that_stage_imports():
    train_files, report_files = (
        {
            path.relative_to(PACKAGE_DIRECTORY).as_posix()
            for path in find_dependency_files(f"pipeline.stages.{name}")
        }
        for name in ("train", "report")
    )
    assert {
        "training/trainer.py",
        "models/detectors/sortnet.py",
        "io/images.py",
        "augment/transforms.py",
    } <= train_files
    assert not [path for path in train_files if path.startswith(("report/", "registry/", "export/", "cli/"))]
    assert "report/templates/run.html" in report_files
    assert "training/trainer.py" not in report_files
