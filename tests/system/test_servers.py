import signal
import socket
import subprocess
import sys

import pytest

from sortline.errors import SortlineError
from sortline.system.servers import LOOPBACK_HOST, find_free_port, is_alive, is_listening, run_server

pytestmark = pytest.mark.integration

OWNER_SCRIPT = """
import sys, time
from pathlib import Path
from sortline.system.servers import run_server
with run_server("The server", sys.argv[3:], int(sys.argv[1]), Path(sys.argv[2])) as server:
    print(server.pid, flush=True)
    while True:  # a signal that arrives just before a sleep is handled only after it
        time.sleep(0.1)
"""


def build_server_command(port, directory):
    return [
        sys.executable,
        "-m",
        "http.server",
        "--bind",
        LOOPBACK_HOST,
        "--directory",
        str(directory),
        str(port),
    ]


def start_owner(port, directory):
    command = [
        sys.executable,
        "-c",
        OWNER_SCRIPT,
        str(port),
        directory / "log",
        *build_server_command(port, directory),
    ]
    owner = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return owner, int(owner.stdout.readline())


@pytest.mark.usefixtures("default_sighup_in_children")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP"])
def test_run_server_stops_server_when_owner_receives_signal(tmp_path, signal_name):
    owner, server_pid = start_owner(find_free_port(), tmp_path)
    with owner:
        owner.send_signal(getattr(signal, signal_name))
    assert not is_alive(server_pid)


def test_run_server_stops_orphan_when_previous_owner_was_killed(tmp_path):
    port = find_free_port()
    owner, orphan_pid = start_owner(port, tmp_path)
    with owner:
        owner.kill()
    assert is_alive(orphan_pid)
    with run_server("The server", build_server_command(port, tmp_path), port, tmp_path / "log"):
        assert not is_alive(orphan_pid)
        assert is_listening(port)
    assert not is_listening(port)


def test_run_server_raises_when_port_is_in_use_or_startup_fails(tmp_path):
    with socket.create_server((LOOPBACK_HOST, 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SortlineError, match="Give another with --port"):
            run_server("The server", build_server_command(port, tmp_path), port, tmp_path / "log").__enter__()
    with pytest.raises(SortlineError, match="did not start"):
        run_server("The server", [sys.executable, "-c", ""], port, tmp_path / "log").__enter__()
