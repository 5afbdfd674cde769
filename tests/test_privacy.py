"""A data directory is untrusted input, and servers must listen only on loopback."""

import json
import pickle
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port, is_listening
from support.helpers import YOLO_ROW, make_coco_document, write_files

AUDITED_READ_SCRIPT = """
import json, sys
import sortline.data.qc.directories
audit_events = []
sys.addaudithook(lambda event, args: audit_events.append([event, str(args[0])]) if event in {events} else None)
result = sortline.read_labels(sys.argv[1])
print(json.dumps([[record.path for record in result.dataset.photos], audit_events]))
""".format(events=("open", "os.scandir", "pickle.find_class", "socket.connect", "os.system"))


@pytest.mark.integration
def test_read_labels_never_unpickles_or_opens_paths_named_in_files(tmp_path):
    outside = write_files(tmp_path / "outside", {"b.jpg": None, "b.txt": YOLO_ROW})
    files = {
        "a.jpg": None,
        "a.txt": YOLO_ROW,
        "data.yaml": f"path: {outside}\ntrain: ../outside\nnames: [shell]\nx: !!python/object/apply:os.system [exit]",
        "train.txt": f"{outside / 'b.jpg'}\n../outside/b.jpg",
        "x.json": make_coco_document([{}], names=["../outside/b.jpg"]),
        "x.csv": f"image,xmin,ymin,xmax,ymax,class\n{outside / 'b.jpg'},1,1,9,9,shell",
        **dict.fromkeys(("labels.cache", "best.pt", "a.npy", "labels.pkl"), pickle.dumps(Path())),
    }
    command = [sys.executable, "-c", AUDITED_READ_SCRIPT, write_files(tmp_path / "photos", files)]
    image_paths, audit_events = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert image_paths == ["a.jpg"]
    assert {event for event, _ in audit_events} == {"open", "os.scandir"}
    opened_paths = {
        Path(name).resolve() for _, name in audit_events if Path(name).resolve().is_relative_to(tmp_path)
    }
    expected_names = ("", "a.jpg", "a.txt", "data.yaml", "train.txt", "x.json", "x.csv")
    assert opened_paths == {tmp_path / "photos" / name for name in expected_names}


def test_mlflow_ui_listens_on_loopback_and_stops_with_command(project):
    command = [find_executable("sortline"), "registry", "ui", "--port", str(port := find_free_port())]
    with psutil.Popen(command, cwd=project, env=build_environment(), stderr=subprocess.DEVNULL) as process:
        try:
            while not is_listening(port):
                assert process.poll() is None
                time.sleep(0.2)
            servers = process.children(recursive=True)
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/model-versions/search"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
                assert [row["version"] for row in json.load(response)["model_versions"]] == ["1"]
            connections = [connection for server in servers for connection in server.net_connections()]
            listeners = [connection for connection in connections if connection.status == psutil.CONN_LISTEN]
            assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}
            assert all(server.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true" for server in servers)
        finally:
            process.terminate()
    psutil.wait_procs(servers, 15)
    assert not is_listening(port)
