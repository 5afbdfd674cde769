"""Upgrades from synthetic old templates. tests/test_stored.py upgrades real old projects."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from sortline.errors import SortlineError
from sortline.project.init import init_project
from sortline.project.template import load_current_template, write_template_record
from sortline.project.upgrade import apply_upgrade, require_current_template
from sortline.project.yaml_merge import YamlMerger
from sortline.system.processes import commit_paths
from support.helpers import hash_files, run_command, set_params, write_files


def create_outdated_project(directory, name, current_text, old_text):
    """Create a project whose template has `old_text` for `current_text` in `name`. Return that file."""
    init_project(directory)
    template = load_current_template()
    assert current_text in template[name]
    template[name] = template[name].replace(current_text, old_text)
    (directory / name).write_text(template[name], encoding="utf-8")
    write_template_record(directory, template)
    commit_paths("An earlier release", [name, ".sortline-template.json"], directory)
    return directory / name


@pytest.mark.integration
def test_upgrade_changes_nothing_when_project_is_current(tmp_path):
    init_project(tmp_path, settings=["train.steps=5"])
    original_hashes = hash_files(tmp_path)
    require_current_template(tmp_path)
    assert not apply_upgrade(tmp_path).files
    assert hash_files(tmp_path) == original_hashes


@pytest.mark.integration
def test_upgrade_detects_and_commits_template_change(tmp_path):
    file = create_outdated_project(tmp_path, "dvc.yaml", "    always_changed: true\n", "")
    with pytest.raises(SortlineError, match="sortline upgrade"):
        require_current_template(tmp_path)
    assert apply_upgrade(tmp_path).is_committed
    require_current_template(tmp_path)
    assert file.read_text("utf-8") == load_current_template()["dvc.yaml"]
    assert run_command("git", "status", "--porcelain", cwd=tmp_path).stdout == ""


@pytest.mark.integration
def test_upgrade_preserves_uncommitted_edits_and_crlf(tmp_path):
    file = create_outdated_project(tmp_path, "params.yaml", "  seed: 0\n", "")
    set_params(tmp_path, "train.steps=5")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert not apply_upgrade(tmp_path).is_committed
    assert b"  seed: 0\r\n" in file.read_bytes()
    assert b"  steps: 5" in file.read_bytes()


@pytest.mark.parametrize(
    ("name", "current_text", "error_pattern"),
    [
        ("dvc.yaml", "sortline stage train", r"dvc.yaml, line \d+: stages.train.cmd"),
        ("flows/retrain.py", "stages_to_run()", "(?s)flows/retrain.py:.*mine"),
    ],
)
@pytest.mark.integration
def test_upgrade_reports_conflict_and_changes_nothing(tmp_path, name, current_text, error_pattern):
    file = create_outdated_project(tmp_path, name, current_text, "earlier_text")
    file.write_text(file.read_text("utf-8").replace("earlier_text", "mine"), encoding="utf-8")
    original_hashes = hash_files(tmp_path)
    with pytest.raises(SortlineError, match=error_pattern):
        apply_upgrade(tmp_path)
    assert hash_files(tmp_path) == original_hashes
    apply_upgrade(tmp_path, "mine")
    require_current_template(tmp_path)
    assert current_text not in file.read_text("utf-8")


def test_yaml_merger_preserves_user_values_comments_and_layout():
    base = "# top\ntrain:\n  steps: null  # old\n  batch: 8\n  gone: 1\n  names: {}\n"
    local = "# top\ntrain:\n    # why\n    steps: '5 #' # old\n    batch: 8 # fits\n    gone: 1\n    names:\n      a: b\n# end\n"
    new = "# Top\ntrain:\n  steps: 9  # new\n  added: 1  # it\n  batch: null\n  names: {}\n\nmore:\n  x: 1\n"
    merger = YamlMerger("params.yaml", is_settings_file=True)
    assert merger.merge_documents(base, local, new) == (
        "# Top\ntrain:\n    # why\n    steps: '5 #'  # new\n    added: 1  # it\n    batch: null # fits\n"
        "    names:\n      a: b\n\nmore:\n  x: 1\n# end\n"
    )
    assert (merger.conflicts, merger.changes) == ([], ["train.batch is now null", "train.gone is removed"])
    merger.merge_documents(base, local.replace("gone: 1", "gone: 2"), new)
    assert merger.conflicts == [
        "params.yaml, line 6: train.gone: you changed it, and this release has removed it."
    ]


def test_yaml_merger_reorders_stages_and_merges_lists():
    base = "stages:\n  a:\n    deps: [x, y]\n  b:\n    outs:\n      - p\n"
    local = "stages:\n  a:\n    deps: [x, y, mine]\n  upload:\n    cmd: up\n  b:\n    outs:\n      - p\n      - q  # mine\n"
    new = "stages:\n  b:\n    outs:\n      - p: {cache: false}\n  a:\n    deps: [x, z]\n"
    assert YamlMerger("dvc.yaml").merge_documents(base, local, new) == (
        "stages:\n  b:\n    outs:\n      - q  # mine\n      - p: {cache: false}\n"
        "  a:\n    deps: [x, mine, z]\n  upload:\n    cmd: up\n"
    )


SECTION = st.dictionaries(
    st.sampled_from("abcd"), st.sampled_from(["1", "'x # y'", "[1, 2]", "null"]), min_size=1
)
DOCUMENTS = st.dictionaries(st.sampled_from("stu"), SECTION, min_size=1).map(
    lambda sections: "".join(
        f"# about {name}\n{name}:\n" + "".join(f"  {key}: {value}  # {key}\n" for key, value in keys.items())
        for name, keys in sections.items()
    )
)


@pytest.mark.integration
@given(DOCUMENTS, DOCUMENTS, DOCUMENTS)
def test_yaml_merger_returns_changed_side_and_is_idempotent(base, local, new):
    def merge_documents(*sides):
        return YamlMerger("file", is_settings_file=True, prefer="mine").merge_documents(*sides)

    assert merge_documents(base, base, new) == new
    assert merge_documents(base, local, base) == local
    merged_text = merge_documents(base, local, new)
    assert YAML().load(merge_documents(base, merged_text, new)) == YAML().load(merged_text)


def write_failing_hook(project):
    hook = project / ".git/hooks/pre-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\nexit 1\n", encoding="utf-8")
    hook.chmod(0o755)
    return hook


@pytest.mark.integration
def test_upgrade_commits_on_retry_when_first_commit_failed(tmp_path):
    create_outdated_project(tmp_path, "dvc.yaml", "    always_changed: true\n", "")
    hook = write_failing_hook(tmp_path)
    run_command("sortline", "upgrade", cwd=tmp_path, expect_success=False)
    hook.unlink()
    assert "Upgraded dvc.yaml" in run_command("sortline", "upgrade", cwd=tmp_path).stdout
    assert run_command("git", "status", "--porcelain", cwd=tmp_path).stdout == ""
    assert not apply_upgrade(tmp_path).files


@pytest.mark.integration
def test_init_removes_only_its_own_files_when_commit_fails(tmp_path):
    failing_signing_env = {"GIT_CONFIG_PARAMETERS": "'commit.gpgsign=true' 'gpg.program=false'"}
    run_command("sortline", "init", tmp_path / "new", env=failing_signing_env, expect_success=False)
    assert not (tmp_path / "new").exists()
    original_hashes = hash_files(write_files(tmp_path, {"datasets/notes.txt": "mine"}))
    run_command("sortline", "init", tmp_path / "absent" / "..", env=failing_signing_env, expect_success=False)
    assert hash_files(tmp_path) == original_hashes
    run_command("git", "init", cwd=tmp_path)
    run_command("sortline", "init", tmp_path, env=failing_signing_env, expect_success=False)
    assert run_command("git", "status", "--porcelain", cwd=tmp_path).stdout == "?? datasets/\n"
    run_command("sortline", "init", tmp_path)


@pytest.mark.integration
def test_upgrade_retry_does_not_commit_later_user_edits(tmp_path):
    file = create_outdated_project(tmp_path, "dvc.yaml", "    always_changed: true\n", "")
    hook = write_failing_hook(tmp_path)
    run_command("sortline", "upgrade", cwd=tmp_path, expect_success=False)
    hook.unlink()
    file.write_text(file.read_text("utf-8") + "# edited\n", encoding="utf-8")
    assert not apply_upgrade(tmp_path).is_committed
