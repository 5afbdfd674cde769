"""Tests of the retraining flow against real Prefect servers."""

import json
import shutil
import subprocess
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from PIL import Image, ImageEnhance, ImageFilter

import sortline
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port
from support.helpers import run_command, set_params, write_files
from support.simulation import SimulatedModel, set_next_model, write_frames


@pytest.fixture
def webhook():
    calls = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", calls
        server.shutdown()


def poll_until(condition, description, log_path):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{description}\n{log_path.read_text(encoding='utf-8')}"
        time.sleep(1)
    return result


def test_retrain_schedule_rejects_uncommitted_settings_then_registers_new_batch(
    simulated_project, tmp_path, webhook
):
    project = simulated_project
    url, calls = webhook
    run_command("dvc", "remote", "add", "--default", "store", tmp_path / "store", cwd=project)
    shutil.move(tmp_path / "source", project / "datasets/photos")
    set_params(project, "ingest.source=datasets/photos", "register.name=R&D")
    write_frames(project / "datasets/photos/second", 6, seed=1)
    set_next_model(project, SimulatedModel(0.3))
    port, log_path = find_free_port(), tmp_path / "log"
    environment = {
        "SORTLINE_WEBHOOK": url,
        "SORTLINE_SETTLE_SECONDS": "0",
        "PREFECT_RUNNER_POLL_FREQUENCY": "2",
    }

    def query_api(resource):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/api/{resource}/filter", b"{}", {"Content-Type": "application/json"}
        )
        return json.load(urllib.request.urlopen(request))

    command = [find_executable("sortline"), "retrain", "--cron", "* * * * * */10", "--port", str(port)]
    with (
        log_path.open("wb") as output,
        subprocess.Popen(
            command, cwd=project, env=build_environment(environment), stdout=output, stderr=output
        ) as server,
    ):
        try:
            failure = poll_until(lambda: calls, "no run failed", log_path)[0]
            assert (failure["event"], "params.yaml" in failure["headline"]) == ("failed", True)
            run_command(
                "git",
                "-c",
                "user.name=t",
                "-c",
                "user.email=t@localhost",
                "commit",
                "-am",
                "Settings",
                cwd=project,
            )
            summary = poll_until(
                lambda: [
                    artifact for artifact in query_api("artifacts") if artifact["key"] == "retrain-summary"
                ],
                "no run finished",
                log_path,
            )[0]
            assert "Version 2 is not promoted" in summary["data"]
            assert set(paths.STAGES) <= {task["name"] for task in query_api("task_runs")}
            assert any("Read 76 photos, 6 of them new" in line["message"] for line in query_api("logs"))
            assert "CANCELLED" in {flow_run["state_type"] for flow_run in query_api("flow_runs")}
            attention_calls = poll_until(
                lambda: [call for call in calls if call["event"] == "attention"], "no call", log_path
            )
            assert "sortline registry promote 2" in attention_calls[0]["text"]

            other_project = tmp_path / "other"
            init_project(other_project)
            result = run_command(
                "sortline",
                "retrain",
                "--cron",
                "0 2 * * *",
                "--port",
                port,
                cwd=other_project,
                expect_success=False,
            )
            assert f"cannot use port {port}" in result.stderr
            children = psutil.Process(server.pid).children()
            next(child for child in children if "server" in child.cmdline()).kill()
            assert server.wait(300) == 75
            assert "Prefect server has stopped" in " ".join(call["text"] for call in calls)
        finally:
            server.terminate()
    first, second = json.loads(run_command("sortline", "registry", "list", "--json", cwd=project).stdout)
    assert (first["aliases"], second["aliases"]) == (["champion"], [])
    assert (
        "nfiles: 154"
        in run_command("git", "show", f"{second['commit']}:datasets/photos.dvc", cwd=project).stdout
    )
    assert (
        "datasets/splits.csv"
        in run_command("git", "show", "--stat", second["results_commit"], cwd=project).stdout
    )
    assert "in sync" in run_command("dvc", "status", "--cloud", cwd=project).stdout


def test_retrain_recovers_from_kill_and_does_not_retry_invalid_data(project):
    lock = (project / "dvc.lock").read_bytes()
    write_files(
        project,
        {
            ".dvc/tmp/rwlock": '{"wri',
            "dvc.lock": lock[: lock.index(b"md5") + 12] + b"\n  ingest:\n",
            ".git/index.lock": "",
        },
    )
    summary = json.loads(run_command("sortline", "retrain", "--json", cwd=project).stdout)
    assert (summary["version"], summary["promoted"], summary["needs_attention"]) == (1, False, False)
    set_params(project, "ingest.rename={nosuch: shell}")
    result = run_command("sortline", "retrain", cwd=project, expect_success=False)
    assert "Error: Stage ingest failed. ingest.rename names 'nosuch'" in result.stderr
    assert result.stderr.count("Running stage 'ingest'") == 1


def test_suggest_detects_drift_and_exports_pre_annotations(project, tmp_path):
    write_demo_dataset(tmp_path / "line", image_count=8, seed=5)
    image_paths = sorted(tmp_path.glob("line/images/*"))
    for name, transform in {
        "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.55),
        "soft": lambda image: image.filter(ImageFilter.GaussianBlur(4)),
    }.items():
        (tmp_path / name).mkdir()
        for path in image_paths:
            transform(Image.open(path)).save(tmp_path / name / path.name)
    for path in image_paths:
        Image.open(path).save(path.with_name(f"again-{path.name}"))

    def run_suggest(directory_name):
        arguments = [
            tmp_path / directory_name,
            "--count",
            4,
            "--output",
            tmp_path / "next" / directory_name,
            "--json",
        ]
        return json.loads(run_command("sortline", "suggest", *arguments, cwd=project).stdout)

    result = run_suggest("line")
    assert not result["drift"]
    assert len({suggestion["photo"][-8:] for suggestion in result["picked"]}) == 4
    dataset = sortline.read_labels(tmp_path / "next/line").dataset
    assert len(dataset.photos) == 4
    assert all(len(record.objects) > 3 for record in dataset.photos)
    assert "darker" in run_suggest("dark")["drift_reasons"][0]
    assert "blurred" in run_suggest("soft")["drift_reasons"][0]
