"""End-to-end tests of the FiftyOne App, with a real MongoDB server and a real browser."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import psutil
import pymongo
import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect

import sortline
from sortline.browse.contents import load_project_contents
from sortline.browse.database import DATABASE_URI_ENV_VAR, find_mongod, run_database
from sortline.data.qc.edit_sources import APPROVED_PATH_PREFIX
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.data.writing import export_for_annotation
from sortline.io.files import read_json, write_json
from sortline.ops.boxes import box_centers, box_iou
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port, is_alive, stop_orphans
from support.helpers import hash_files, require_program, run_command, run_stages

pytestmark = pytest.mark.integration

TIMEOUT_MS = 120_000


@pytest.fixture(autouse=True)
def mongod():
    require_program(find_mongod(), "MongoDB")


@contextmanager
def run_browse(project):
    """Run `sortline browse`, and yield the process and the App's URL."""
    port = find_free_port()
    command = [find_executable("sortline"), "browse", "--port", str(port)]
    environment = build_environment({"BROWSER": "true"})
    with subprocess.Popen(
        command, cwd=project, env=environment, stderr=subprocess.PIPE, encoding="utf-8"
    ) as process:
        try:
            lines = []
            while "FiftyOne is at" not in (line := process.stderr.readline()):
                assert line, "".join(lines)
                lines.append(line)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            stderr = process.stderr.read()
            process.wait()
            stop_orphans(project / paths.STATE_DIRECTORY / "mongodb")
            assert "Traceback" not in stderr, stderr


class AppPage:
    """Page object for the user's mouse and keyboard actions in the App."""

    def __init__(self, browser, url):
        self.page = page = browser.new_page(viewport={"width": 1800, "height": 800})
        page.set_default_timeout(TIMEOUT_MS)
        local_prefixes = (url, "blob:")
        page.route(
            "**/*",
            lambda route: (
                route.continue_() if route.request.url.startswith(local_prefixes) else route.abort()
            ),
        )
        page.goto(url)
        page.get_by_text("Dismiss").click()  # FiftyOne's welcome dialog
        self.tiles = page.locator("[data-cy=looker]")

    def open_view(self, name, count):
        self.page.locator("[data-cy=saved-views-selection]").click()
        self.page.get_by_text(name, exact=True).click()
        self.page.wait_for_url(f"**view={name.replace(' ', '-')}*")
        self.expect_count(count)

    def expect_count(self, count):
        counter = self.page.locator("[data-cy=entry-counts]")
        expect(counter).to_contain_text(re.compile(rf"^{count} "), timeout=TIMEOUT_MS)

    def select_first(self):
        self.tiles.first.hover()
        self.tiles.first.click(position={"x": 10, "y": 10})

    def expect_write(self, url_pattern):
        """Return a context manager that waits for a successful response whose URL matches `url_pattern`."""
        return self.page.expect_response(
            lambda response: response.ok and re.search(url_pattern, response.url) is not None
        )

    def press_button(self, button):
        with self.expect_write("/operators/execute$"):
            self.page.get_by_text(button, exact=True).last.click()

    def add_tag(self, name):
        self.page.locator("[data-cy=action-tag-sample-labels]").last.click()
        self.page.get_by_placeholder("+ tag").fill(name)
        self.page.keyboard.press("Enter")
        with self.expect_write("/tag$"):
            self.page.get_by_text("Apply", exact=True).click()

    def to_screen_position(self, record, x, y):
        """Convert pixel (`x`, `y`) of the open image to screen coordinates."""
        area = self.page.locator("[data-cy=lighter-sample-image]").bounding_box()
        scale = area["width"] / record.width
        return area["x"] + float(x) * scale, area["y"] + float(y) * scale

    def drag(self, start, end):
        self.page.mouse.move(*start)
        self.page.mouse.down()
        self.page.mouse.move(*end, steps=3)
        self.page.mouse.up()

    def edit_box(self, position):
        """Click the box at `position`, with retries: the canvas does not signal when it accepts clicks."""
        form = self.page.locator("[data-cy=annotate-edit-back]")
        expect(form).to_be_hidden(timeout=TIMEOUT_MS)
        for _ in range(TIMEOUT_MS // 3000):
            self.page.locator("[data-cy=select-action]").click()
            self.page.mouse.click(*position, delay=50)
            with suppress(PlaywrightTimeout):
                form.wait_for(timeout=3000)
                return
        pytest.fail("the box could not be selected")


def run_fiftyone_script(code):
    """Run `code` in a subprocess with `dataset` defined, and return the JSON that it prints."""
    preamble = "import json; from sortline.system import memory; memory.configure_garbage_collector()\n"
    preamble += "import fiftyone as fo; dataset = fo.load_dataset(fo.list_datasets()[0])\n"
    result = subprocess.run(
        [sys.executable, "-c", preamble + code], capture_output=True, encoding="utf-8", check=False
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def load_split_records(project):
    dataset = Workspace.from_project(project).load_dataset(paths.SPLIT_DATASET)
    return dataset.classes, {record.path: record for record in dataset.photos}


def test_browse_edits_persist_after_kill_and_reach_split_dataset(project, tmp_path, browser):
    write_demo_dataset(tmp_path / "line", image_count=2, seed=5)
    run_command("sortline", "suggest", tmp_path / "line/images", cwd=project)
    source_before = hash_files(project / "datasets/photos")
    metrics = read_json(project / paths.METRICS)
    classes, before = load_split_records(project)
    edited, excluded = list(before.values())[:2]
    boxes = edited.objects.xyxy
    centers = box_centers(boxes)
    is_isolated = ((centers[:, None] > boxes[:, :2] - 25) & (centers[:, None] < boxes[:, 2:] + 8)).all(
        axis=2
    ).sum(axis=1) == 1
    changed_index, deleted_index = np.flatnonzero(is_isolated)[:2]
    new_class = (edited.objects.class_id[changed_index] + 1) % len(classes)

    with run_browse(project) as (process, url):
        app = AppPage(browser, url)
        page = app.page
        app.expect_count(2)  # the initial view is the suggestion queue
        app.select_first()
        app.press_button("Approve")
        app.expect_count(1)
        app.open_view("missed", metrics["misses"])
        app.open_view("false alarms", metrics["false_alarms"])
        app.open_view("all photos", len(before) + 2)

        app.tiles.nth(1).click()
        app.add_tag("exclude")
        page.keyboard.press("Escape")
        page.goto(page.url.split("&id=")[0])
        app.tiles.first.click()
        page.locator("[data-cy=annotate]").click()
        page.locator("[data-cy=lighter-sample-renderer-canvas]").wait_for()
        expect(page.locator("[data-cy=modal] [data-cy=sidebar]")).to_contain_text(
            classes[0], timeout=TIMEOUT_MS
        )
        run_stages(project, "scan", "scan")  # start a pipeline run while the user is editing

        app.edit_box(app.to_screen_position(edited, *centers[deleted_index]))
        with app.expect_write("/sample/"):
            page.keyboard.press("Delete")
        app.edit_box(app.to_screen_position(edited, *centers[changed_index]))
        with app.expect_write("/sample/"):
            app.drag(
                app.to_screen_position(edited, *centers[changed_index]),
                app.to_screen_position(edited, *(centers[changed_index] + [12, 0])),
            )
        page.get_by_role("combobox", name="label").click()
        with app.expect_write("/sample/"):
            page.get_by_role("option", name=classes[new_class], exact=True).click()
        run_stages(project, "ingest", "split")
        assert len(load_split_records(project)[1][edited.path].objects) == len(boxes)
        with app.expect_write("/sample/"):
            app.drag(app.to_screen_position(edited, 200, 3), app.to_screen_position(edited, 260, 14))
        process.kill()
        page.close()

    run_command("dvc", "repro", "split", cwd=project)
    classes_after, after = load_split_records(project)
    labels = after[edited.path].objects.remap_classes(classes_after, classes)
    expected = edited.objects[np.arange(len(boxes)) != deleted_index]
    shifted_index = changed_index - (deleted_index < changed_index)
    expected.class_id[shifted_index] = new_class
    expected.xyxy[shifted_index] += [12, 0, 12, 0]
    assert labels.class_id[:-1].tolist() == expected.class_id.tolist()
    assert labels.xyxy == pytest.approx(np.vstack([expected.xyxy, [200, 3, 260, 14]]), abs=1.5)
    assert labels.angle[:-1] == pytest.approx(expected.angle, abs=0.01, nan_ok=True)
    displacement = np.subtract(labels.polygon[shifted_index], expected.polygon[shifted_index]).reshape(-1, 2)
    assert np.abs(displacement - [12, 0]).max() < 1.5
    assert excluded.path not in after
    (approved,) = (record for path, record in after.items() if path.startswith(APPROVED_PATH_PREFIX))
    assert len(approved.objects) > 3
    assert not approved.is_model_labeled
    assert Workspace.from_project(project).load_dataset(paths.SPLIT_DATASET).load_image(approved).shape == (
        480,
        640,
        3,
    )
    assert hash_files(project / "datasets/photos") == source_before


def test_browse_keeps_decisions_and_views_across_runs(demo_directory, tmp_path):
    project = tmp_path / "project"
    source = shutil.copytree(demo_directory, tmp_path / "photos")
    init_project(
        project,
        source,
        settings=[f"qc.second_labels={demo_directory.with_name('second')}", "scan.settle_seconds=0"],
    )
    with run_database(tmp_path / "shared"):
        assert (
            "Building" in run_command("sortline", "browse", "--no-app", cwd=project).stderr
        )  # before any stage
        rows, resolved_row, first_id = run_fiftyone_script(
            "from sortline.browse import actions\n"
            "view = dataset.load_saved_view('labeller disagreements')\n"
            "rows = list(zip(*view.values(['id', 'image', 'disagreements.kind', 'disagreements.label'])))\n"
            "class_mismatches = [row for row in rows if row[2] == 'class']\n"
            "actions.resolve_cases(dataset, 'disagreements', {class_mismatches[0][0]}, accept=True)\n"
            "dataset.save_view('custom', dataset.select(dataset.first().id))\n"
            "print(json.dumps([rows, class_mismatches[0], dataset.first().id]))"
        )
        assert "Building" in run_command("sortline", "browse", "--no-app", cwd=project).stderr
        run_stages(project, last="split")
        queue = read_json(project / paths.QC_SUMMARY)["agreement"]["worklist"]
        assert len(queue) == len(rows) - 1
        _, records = load_split_records(project)
        assert records[resolved_row[1]].label_file.startswith("browse/")

        moved = next(path for path in records if path != resolved_row[1])
        (source / moved).rename(source / "elsewhere.jpg")
        with (project / paths.TAGS).open("a", encoding="utf-8") as tag_file:
            tag_file.write(f"{moved},relabel\n{resolved_row[1]},relabel\nhalf typed\n")
        stderr = run_command("sortline", "browse", "--no-app", cwd=project).stderr
        assert "a row needs an image and a tag" in stderr
        assert "has moved or changed" in stderr
        assert not list((project / paths.LABELING_QUEUE / "relabel").rglob("*.jpg"))
        remaining_count, custom_view_ids = run_fiftyone_script(
            "print(json.dumps([len(dataset.load_saved_view('labeller disagreements')), dataset.load_saved_view('custom').values('id')]))"
        )
        assert (remaining_count, custom_view_ids) == (len(queue), [first_id])
        assert "up to date" in run_command("sortline", "browse", "--no-app", cwd=project).stderr

        with pymongo.MongoClient(os.environ[DATABASE_URI_ENV_VAR]) as client:
            client.fiftyone.config.update_one({}, {"$set": {"version": "0.14.0"}})
            assert (
                "never migrates"
                in run_command("sortline", "browse", "--no-app", cwd=project, expect_success=False).stderr
            )
            assert client.fiftyone.config.find_one()["version"] == "0.14.0"


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="this system has no SIGHUP")
@pytest.mark.usefixtures("default_sighup_in_children")
def test_browse_stops_database_on_sighup(demo_directory, tmp_path):
    init_project(project := tmp_path / "project", demo_directory)
    with run_browse(project) as (process, _):
        children = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 0
        assert children
        assert not any(is_alive(child.pid) for child in children)


def test_browse_matches_fiftyone_evaluation_and_labels_anomalies(project, tmp_path):
    results = read_json(project / paths.EVALUATION_RESULTS)
    anomaly = results["unusual"][0]
    results["unusual"][1] = anomaly | {"xyxy": [1, 2, 11, 12], "anomaly_score": 99}
    write_json(project / paths.EVALUATION_RESULTS, results)
    with run_database(tmp_path / "shared"):
        run_command("sortline", "browse", "--no-app", cwd=project)
        actual, expected = run_fiftyone_script(
            "from sortline.browse import actions\n"
            "test = dataset.load_evaluation_view('test')\n"
            "test.evaluate_detections('predictions', 'ground_truth', eval_key='again', classwise=False)\n"
            "def get_results(key):\n"
            "    results = dataset.load_evaluation_results(key)\n"
            "    rows = zip(results.ytrue, results.ypred, results.ytrue_ids, results.ypred_ids, results.confs)\n"
            "    label_paths = [f'{field}.detections.{key}' for field in ('ground_truth', 'predictions')]\n"
            "    paths = [*label_paths, *(f'{field}_id' for field in label_paths), f'{key}_tp', f'{key}_fp', f'{key}_fn']\n"
            "    return sorted(map(repr, rows)), round(test.sum(f'{label_paths[0]}_iou'), 2), *test.values(paths)\n"
            "print(json.dumps([get_results('test'), get_results('again')]))\n"
            "anomalies = dataset.load_saved_view('unusual items').limit(2)\n"
            "assert dataset[anomalies.first().sample_id].unusual_heat.map[:14, :14].any()\n"
            "actions.label_anomalous_items(dataset, set(anomalies.values('id')), 'stone')"
        )
        run_command("sortline", "browse", "--no-app", cwd=project)
    assert actual == expected
    metrics = read_json(project / paths.METRICS)
    assert list(map(sum, actual[-3:])) == [metrics[name] for name in ("hits", "false_alarms", "misses")]
    contents = load_project_contents(Workspace.from_project(project))
    (record,) = (record for record in contents.dataset.photos if record.path == anomaly["photo"])
    stones = record.objects[record.objects.class_id == contents.dataset.classes.index("stone")]
    assert box_iou(stones.xyxy, np.array([anomaly["xyxy"], [1, 2, 11, 12]])).diagonal().min() > 0.5


def test_label_grouped_items_skips_individually_labeled_items(demo_directory, tmp_path):
    dataset = sortline.read_labels(demo_directory).dataset
    proposals = [
        replace(
            record,
            objects=Detections.from_arrays(
                record.objects.xyxy, [0] * len(record.objects), record.objects.score / 2
            ),
        )
        for record in dataset.photos[:2]
    ]
    export_for_annotation(Dataset(dataset.source, ["item"], proposals), tmp_path / "frames")
    init_project(project := tmp_path / "project", tmp_path / "frames", settings=["scan.settle_seconds=0"])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    with run_database(tmp_path / "shared"):
        run_command("sortline", "browse", "--no-app", cwd=project, env=offline)
        group_size, item_count = run_fiftyone_script(
            "from sortline.browse import actions\n"
            "view = dataset.load_saved_view('item groups')\n"
            "ids, total = view.match(fo.ViewField('groups.kind') == 'group 1').values('id'), len(view)\n"
            "actions.label_grouped_items(dataset, {ids[0]}, 'odd', apply_to_groups=False)\n"
            "actions.label_grouped_items(dataset, {ids[1]}, None, apply_to_groups=False)\n"
            "actions.label_grouped_items(dataset, {ids[2]}, 'good', apply_to_groups=True)\n"
            "print(json.dumps([len(ids), total]))"
        )
        run_command("sortline", "browse", "--no-app", cwd=project, env=offline)
    run_stages(project, last="qc")
    summary = read_json(project / paths.QC_SUMMARY)
    assert summary["classes"] == {"item": item_count - group_size, "odd": 1, "good": group_size - 2}
    assert summary["model_labelled"] == 2
    assert "<b>model-labelled</b>" in (project / paths.QC_REPORT / "index.html").read_text(encoding="utf-8")
