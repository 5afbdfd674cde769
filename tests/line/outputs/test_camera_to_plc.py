"""End-to-end tests of `sortline watch` from a camera to a PLC and an MQTT broker, each restarted during the run."""

import json
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pytest

from sortline.system.processes import build_environment, find_executable
from support.cameras import SIMULATOR, RtspServer
from support.servers import Broker, Plc, run_in_own_network, wait_until
from support.stub_detector import write_stub_detector

pytestmark = pytest.mark.integration

OPTIONS = ["--no-impurities", "--runtime", "onnx", "--reconnect", "inf", "--mm-per-px", "0.5", "--lanes", "2"]


@contextmanager
def start_watch(*arguments):
    """Run `sortline watch` in a subprocess, and yield a list to which its events are appended."""
    command = [find_executable("sortline"), "watch", *map(str, arguments)]
    events = []
    with subprocess.Popen(command, env=build_environment(), stdout=subprocess.PIPE) as process:
        reader = threading.Thread(target=lambda: [events.append(json.loads(line)) for line in process.stdout])
        reader.start()
        try:
            yield events
        finally:
            process.terminate()
            reader.join()
    assert process.returncode == 0


def run_line(directory, source, *options, camera=None):
    """Run `watch` through the restarts, and return the PLC's rejects. Each ball is 10 mm long, above the limit."""
    with Plc() as plc, Broker(directory) as broker:
        output_options = [
            "--modbus",
            plc.address,
            "--mqtt",
            broker.url,
            "--log",
            directory / "log",
            "--length-mm",
            ":7",
        ]
        with start_watch(
            write_stub_detector(directory), source, *OPTIONS, *output_options, *options
        ) as events:

            def get_item_events():
                return [event for event in events if event["event"] == "item"]

            def wait_for_more_rejects():
                ejected_count, published_count = len(plc.rejects()), len(broker.events("item"))
                wait_until(
                    lambda: (
                        len(plc.rejects()) > ejected_count + 1
                        and len(broker.events("item")) > published_count + 1
                    )
                )

            wait_for_more_rejects()
            plc.stop()
            broker.stop()
            item_count = len(get_item_events())
            wait_until(lambda: len(get_item_events()) > item_count + 3)
            unpublished_item = get_item_events()[item_count + 1]
            plc.start()
            broker.start()
            wait_for_more_rejects()
            if camera:
                camera.stop()
                wait_until(lambda: plc.writes[-1].health == 6 and broker.statuses()[-1] == "lost")
                camera.start()
                wait_for_more_rejects()
        wait_until(lambda: broker.events("summary") and broker.statuses()[-1] == "offline")

    summary = events[-1]
    modbus, mqtt = summary["outputs"]["modbus"], summary["outputs"]["mqtt"]
    assert all(item["reasons"] == ["too long"] for item in get_item_events())
    assert abs(np.median([item["length_mm"] for item in get_item_events()]) - 10) < 1
    assert modbus["sent"] + modbus["lost"] == len(get_item_events()) == summary["counts"]["ball"]
    assert modbus["sent"] <= len(plc.rejects()) <= len(get_item_events())
    assert {(slot.lane, slot.kind) for slot in plc.rejects().values()} <= {(1, 2), (2, 2)}
    assert plc.writes[-1].health == 0
    assert mqtt["lost"] > 0
    assert unpublished_item not in broker.events("item")
    assert all(item in get_item_events() for item in broker.events("item"))
    assert f"(all),{len(get_item_events())}," in (directory / "log/lots.csv").read_text(encoding="utf-8")
    notices = " ".join(event["message"] for event in events if event["event"] == "notice")
    assert plc.address in notices
    assert "events were lost" in notices
    return plc.rejects().values()


def test_watch_recovers_from_restarts_when_source_is_rtsp(tmp_path):
    belt_image = np.random.default_rng(0).integers(170, 230, (96, 1600, 3), np.uint8)
    for x in range(20, 1600, 80):
        cv2.circle(belt_image, (x, 70), 10, (200, 20, 20), cv2.FILLED)
    frames = [np.roll(belt_image, 5 * step, axis=1)[:, :320] for step in range(320)]
    with RtspServer(tmp_path, frames) as camera:
        rejects = run_line(tmp_path, camera.url, "--reject-distance", 1250, camera=camera)
    assert {slot.lane for slot in rejects} == {2}


def run_line_on_simulator(directory):
    run_line(Path(directory), "genicam://0", "--cti", SIMULATOR, "--line-scan", "--reject-distance", 80_000)


def test_watch_recovers_from_restarts_when_source_is_line_scan_camera(tmp_path):
    run_in_own_network(run_line_on_simulator, tmp_path)
