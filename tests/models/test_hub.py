"""Downloads into an empty cache, from a hub on loopback."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sortline.models.hub import MOBILENET_V3, REVISIONS
from support.helpers import run_command

pytestmark = pytest.mark.integration

DOWNLOAD_SCRIPT = """
from sortline.models import hub
from sortline.errors import TransientError
hub.MAX_RESPONSE_TIMEOUT_SECONDS = 1
try:
    print(hub.fetch_timm_weights(hub.MOBILENET_V3).read_text())
except TransientError as error:
    print(error)
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        if self.server.status is None:
            self.server.closing.wait()
            return
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", REVISIONS[MOBILENET_V3])
        self.send_header("ETag", '"abc"')
        self.send_header("Content-Length", "7")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if self.server.stalls_body and "/resolve/" in self.path:
            self.server.closing.wait()
            return
        self.wfile.write(b"weights")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_server():
    """A mock hub that responds with its `status`, or never if that is None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.paths, server.status, server.closing = [], 200, threading.Event()
        server.stalls_body = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def download_weights(hub_server, cache_directory):
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub_server.server_port}",
        "HF_HUB_CACHE": str(cache_directory),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
    }
    result = run_command(sys.executable, "-c", DOWNLOAD_SCRIPT, env=variables)
    assert "Retrying" not in result.stderr
    return result.stdout.strip()


def test_download_fetches_pinned_revision_once(hub_server, tmp_path):
    assert download_weights(hub_server, tmp_path) == "weights"
    file_requests = [path for path in hub_server.paths if "/resolve/" in path]
    assert set(file_requests) == {f"/timm/{MOBILENET_V3}/resolve/{REVISIONS[MOBILENET_V3]}/model.safetensors"}
    hub_server.paths.clear()
    assert download_weights(hub_server, tmp_path) == "weights"
    assert not hub_server.paths


@pytest.mark.parametrize(("status", "cause"), [(None, "timed out"), (403, "403"), (503, "503")])
def test_download_reports_cause_without_retrying(hub_server, tmp_path, status, cause):
    hub_server.status = status
    assert cause in download_weights(hub_server, tmp_path).partition("(")[2]
    assert sum("/resolve/" in path for path in hub_server.paths) == 1


def test_download_reports_unusable_cache(hub_server, tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in download_weights(hub_server, tmp_path / "file" / "cache")


def test_download_times_out_when_body_stalls(hub_server, tmp_path):
    hub_server.stalls_body = True
    assert "timed out" in download_weights(hub_server, tmp_path)
