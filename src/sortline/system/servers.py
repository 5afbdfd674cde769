"""Run a server subprocess on loopback, and stop it however its parent process exits."""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from sortline.errors import SortlineError

LOOPBACK_HOST = "127.0.0.1"
START_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS = 180, 30
# Every process of a server inherits these, so that the next start can find the orphans of a killed command.
SERVER_DIRECTORY_ENV_VAR, OWNER_PID_ENV_VAR = "SORTLINE_SERVER_FOLDER", "SORTLINE_SERVER_OWNER"


def find_free_port() -> int:
    with socket.create_server((LOOPBACK_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK_HOST, port), timeout=1):
        return True
    return False


def require_free_port(port: int, name: str) -> None:
    try:
        socket.create_server((LOOPBACK_HOST, port)).close()
    except OSError, OverflowError:
        raise SortlineError(
            f"{name} cannot use port {port}: it is in use or not allowed. Give another with --port."
        ) from None


@contextmanager
def run_server(
    name: str, command: Sequence[str], port: int, log_path: Path, environment: Mapping[str, str] | None = None
) -> Iterator[psutil.Popen]:
    """Start a server, yield its process once it listens on `port`, and stop it on exit.

    Inside the block, SIGTERM and SIGHUP raise KeyboardInterrupt, as Ctrl-C does. None of them reaches the
    server, so cleanup code in the block can still use it.

    Args:
        name: Name of the server in error messages.
        command: Executable and arguments.
        port: Loopback port that `command` listens on.
        log_path: File for its output. The directory identifies its orphans, so no other server may use it.
        environment: Replaces `os.environ`.

    Raises:
        SortlineError: If `port` is unavailable, or the server exits or times out during startup.
    """
    log_path.parent.mkdir(parents=True, exist_ok=True)
    stop_orphans(log_path.parent)
    require_free_port(port, name)
    with raise_interrupt_on_signals(), log_path.open("wb") as log_file:
        server = psutil.Popen(
            command,
            env={**(environment or os.environ), **build_owner_environment(log_path.parent)},
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _has_listening_port(server, port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SortlineError(f"{name} did not start on port {port}. See {log_path}.")
                time.sleep(0.2)
            yield server
        finally:
            stop_processes(_list_process_tree(server))


@contextmanager
def raise_interrupt_on_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C. A signal that is ignored, as under `nohup`, stays ignored."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                previous_handlers[signal_number] = signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def build_owner_environment(directory: Path) -> dict[str, str]:
    """Return the variables that mark this process as a server's owner, for `stop_orphans`."""
    return {SERVER_DIRECTORY_ENV_VAR: str(directory.resolve()), OWNER_PID_ENV_VAR: str(os.getpid())}


def stop_orphans(directory: Path) -> None:
    """Stop the servers of `directory` whose owner process has died. They still hold their port and files."""
    resolved_directory = str(directory.resolve())
    orphans = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            environment = process.environ()
            if environment.get(SERVER_DIRECTORY_ENV_VAR) == resolved_directory and not is_alive(
                int(environment[OWNER_PID_ENV_VAR])
            ):
                orphans.append(process)
    stop_processes(orphans)


def is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def stop_processes(processes: Sequence[psutil.Process]) -> None:
    """Terminate `processes`, and kill those still alive after `STOP_TIMEOUT_SECONDS`."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while any(is_alive(process.pid) for process in processes) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, 0.1)


def _list_process_tree(server: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [server, *server.children(recursive=True)]
    return []


def _has_listening_port(server: psutil.Process, port: int) -> bool:
    """Return whether `server`'s process tree listens on `port`. A connection test could reach another server."""
    for process in _list_process_tree(server):
        with suppress(psutil.Error):
            connections = process.net_connections("tcp")
            if any(
                connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
                for connection in connections
            ):
                return True
    return False
