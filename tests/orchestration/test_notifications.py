import shlex
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.error import URLError

import pytest

from sortline.orchestration import notifications

NEW_CERTIFICATE = "openssl req -x509 -newkey rsa:2048 -nodes -days 1"
# OpenSSL's default CA certificate has no key usage extension, which Python's strict verification requires.
CERTIFICATE_COMMANDS = [
    f"{NEW_CERTIFICATE} -subj /CN=ca -keyout ca.key -out ca.pem",
    f"{NEW_CERTIFICATE} -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key"
    " -addext subjectAltName=IP:127.0.0.1",
]


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(204)
        self.end_headers()


@pytest.mark.integration
def test_webhook_accepts_private_ca_only_when_trusted(tmp_path, monkeypatch):
    for command in CERTIFICATE_COMMANDS:
        subprocess.run(shlex.split(command), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        server.bodies = []
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SORTLINE_WEBHOOK", f"https://127.0.0.1:{server.server_port}")
        with pytest.raises(URLError, match="CERTIFICATE_VERIFY_FAILED"):
            notifications.post_event(tmp_path, "failed", {"headline": "untrusted"})
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        notifications.post_event(tmp_path, "failed", {"headline": "trusted"})
        server.shutdown()
    assert len(server.bodies) == 1
