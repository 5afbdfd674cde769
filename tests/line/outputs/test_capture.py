import os
from contextlib import closing

import pytest

import sortline
from sortline.browse.contents import load_project_contents
from sortline.cli.line_outputs import start_outputs
from sortline.errors import SortlineError
from sortline.io.files import read_json
from sortline.line.outputs.base import OutputContext
from sortline.line.outputs.capture import MAX_BURST_FRAMES, CaptureOutput
from sortline.line.outputs.factory import OutputSettings
from sortline.pipeline.workspace import Workspace
from support.events import BOX, join_notices, make_item_event, make_update
from support.helpers import SPECIAL_CLASS_NAMES, write_files


def make_uncertain_update(index, **fields):
    return make_update(make_item_event(index, uncertain=True), number=index, **fields)


def run_capture(directory, updates, max_bytes=1e9, is_requested=False):
    context = OutputContext(is_live=False, fps=30)
    with closing(CaptureOutput(directory, max_bytes, context)) as capture:
        if is_requested:
            capture.request_capture()
        for update in updates:
            capture.send(update)
    return capture.get_counters(), join_notices(context)


def list_capture_reasons(directory):
    return [image_path.stem.rpartition("-")[2] for image_path in sorted(directory.glob("2*.jpg"))]


def test_capture_saves_hard_examples_as_model_labeled_images(tmp_path):
    run_capture(
        tmp_path,
        [
            make_update(number=1),
            make_update(make_item_event(2, reject=True), number=2),
            make_uncertain_update(3),
            make_uncertain_update(3),  # this item is already in a captured frame
            make_uncertain_update(4, state="blurred"),
            make_update(make_item_event(5, anomaly_score=1.5), number=5),
            make_update(make_item_event(6, event="impurity"), number=6, detected=False),
            make_update(number=7),
        ],
        is_requested=True,
    )
    assert list_capture_reasons(tmp_path) == ["button", "uncertain", "anomaly", "impurity"]
    assert read_json(max(tmp_path.glob("*.json")))["info"]["frame"] == 7
    dataset = sortline.read_labels(tmp_path).dataset
    assert dataset.count_objects_by_class()[SPECIAL_CLASS_NAMES[-1]] == 4
    assert all(record.is_model_labeled and record.objects.xyxy.tolist() == [BOX] for record in dataset.photos)


def test_capture_limits_rate_per_reason_after_burst(tmp_path):
    uncertain_updates = [make_uncertain_update(index, seconds=index / 2) for index in range(130)]
    counters, _ = run_capture(
        tmp_path, [*uncertain_updates, make_update(make_item_event(event="impurity"), seconds=65)]
    )
    assert (counters["kept"], counters["skipped"]) == (MAX_BURST_FRAMES + 3, 130 - MAX_BURST_FRAMES - 2)


def test_capture_evicts_only_unedited_automatic_frames_when_full(tmp_path):
    write_files(tmp_path, {"mine.jpg": None})
    run_capture(
        tmp_path, [make_update(), make_uncertain_update(1), make_uncertain_update(2)], is_requested=True
    )
    _, edited_path, unedited_path = sorted(tmp_path.glob("2*.json"))
    os.utime(edited_path, (0, edited_path.stat().st_mtime + 60))

    def get_used_bytes():
        return sum(path.stat().st_size for path in tmp_path.glob("2*"))

    max_bytes = 1.5 * get_used_bytes()
    counters, _ = run_capture(tmp_path, map(make_uncertain_update, range(3, 13)), max_bytes)
    assert (counters["kept"], counters["removed"]) == (10, 9)
    assert get_used_bytes() <= max_bytes
    assert list_capture_reasons(tmp_path) == ["button", "uncertain", "uncertain", "uncertain"]
    assert (edited_path.exists(), unedited_path.exists(), (tmp_path / "mine.jpg").exists()) == (
        True,
        False,
        True,
    )
    counters, notices = run_capture(tmp_path, [make_uncertain_update(20)], max_bytes / 10)
    assert (counters["lost"], counters["removed"]) == (1, 0)
    assert "raise --capture-limit" in notices


def test_start_outputs_registers_capture_directory_as_labeling_queue(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    workspace = Workspace.from_project()
    context = OutputContext(is_live=False, fps=30)
    with pytest.raises(SortlineError, match="never changed"):
        start_outputs(OutputSettings(capture=workspace.source.location / "kept"), "belt.mp4", context)
    capture, stdout = start_outputs(OutputSettings(capture=tmp_path / "kept"), "belt.mp4", context)
    with closing(capture), closing(stdout):
        assert not any(queue.photos for queue in load_project_contents(workspace).suggestion_queues)
        capture.send(make_uncertain_update(1))
    contents = load_project_contents(workspace)
    (frame,) = contents.suggestion_queues[-1].photos
    assert contents.dataset.classes[frame.objects.class_id[0]] == SPECIAL_CLASS_NAMES[-1]
    assert frame.is_model_labeled
