"""A real Modbus server and a real MQTT broker on loopback. Both can be restarted."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from sortline.system.servers import LOOPBACK_HOST, find_free_port, is_listening
from support.cameras import get_network_isolation_prefix
from support.helpers import require_program


def run_in_own_network(function, *arguments):
    """Call a test module's function in a process whose only network is its own loopback."""
    require_program(shutil.which("ip"), "iproute2")
    code = (
        "import runpy, subprocess, sys; subprocess.check_call('ip link set lo up'.split()); "
        "sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2])[sys.argv[3]](*sys.argv[4:])"
    )
    script_arguments = [Path(__file__).parents[1], function.__code__.co_filename, function.__name__]
    subprocess.check_call(
        [*get_network_isolation_prefix(), sys.executable, "-c", code, *script_arguments, *arguments]
    )


def wait_until(condition, meanwhile=lambda: None):
    """Poll `condition` and return its first truthy result. The timeout only ends a test that would hang."""
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.02)
    return result


class Slot(NamedTuple):
    number: int
    lane: int
    delay_ms: int
    kind: int


class Write(NamedTuple):
    """The register map of docs/outputs.md."""

    address: int
    heartbeat: int
    health: int
    newest: int
    lost: int
    slots: list[Slot]


class Restartable:
    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class Plc(Restartable):
    def __init__(self, registers=100):
        self.port = find_free_port()
        self.address = f"{LOOPBACK_HOST}:{self.port}"
        self.writes = []
        self._registers = registers

    def rejects(self):
        """Return the first written slot of each reject, by reject number."""
        return {slot.number: slot for write in self.writes[::-1] for slot in write.slots}

    def start(self):
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(),), daemon=True)
        self._thread.start()
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self._stopping.set()
        self._thread.join()

    async def _serve(self):
        async def record_write(_function, _start, address, _count, _registers, values):
            if values:
                slots = [Slot(*values[start : start + 4]) for start in range(4, len(values), 4)]
                self.writes.append(Write(address, *values[:4], [slot for slot in slots if slot.number]))

        data = SimData(0, count=self._registers, values=0, datatype=DataType.REGISTERS)
        server = ModbusTcpServer(SimDevice(1, data, action=record_write), address=(LOOPBACK_HOST, self.port))
        await server.serve_forever(background=True)
        await asyncio.to_thread(self._stopping.wait)
        await server.shutdown()


def _find_program(name):
    environment_directories = [
        str(Path(sys.prefix, "line-servers", subdirectory)) for subdirectory in ("bin", "sbin")
    ]
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *environment_directories]))
    require_program(path, name)
    return path


class Broker(Restartable):
    """An MQTT broker with a subscriber to all topics. Sessions persist across restarts, so no message is lost."""

    def __init__(self, directory, login=None):
        self.port = find_free_port()
        self.url = f"mqtt://{LOOPBACK_HOST}:{self.port}"
        self.messages = []
        self._login = login
        self._settings = directory / "mosquitto.conf"
        lines = [
            f"listener {self.port} {LOOPBACK_HOST}",
            "persistence true",
            f"persistence_location {directory}",
        ]
        # When started by root, mosquitto would otherwise switch to a user who cannot read `directory`.
        lines.append("user root")
        if login:
            subprocess.check_call(
                [_find_program("mosquitto_passwd"), "-c", "-b", directory / "passwords", *login]
            )
        lines.append(f"password_file {directory / 'passwords'}" if login else "allow_anonymous true")
        self._settings.write_text("\n".join(lines), encoding="utf-8")

    def events(self, kind):
        return [json.loads(payload) for topic, payload in self.messages if topic.endswith(f"/{kind}")]

    def statuses(self):
        return [payload.decode() for topic, payload in self.messages if topic.endswith("/status")]

    def start(self):
        self.process = subprocess.Popen(
            [_find_program("mosquitto"), "-c", self._settings], stderr=subprocess.DEVNULL
        )
        wait_until(lambda: is_listening(self.port))
        subscribed = threading.Event()
        self._client = Client(CallbackAPIVersion.VERSION2, "test", clean_session=False)
        self._client.username_pw_set(*self._login or [None])
        self._client.on_message = lambda *arguments: self.messages.append(
            (arguments[2].topic, arguments[2].payload)
        )
        self._client.on_connect = lambda client, *_: client.subscribe("#", 1)
        self._client.on_subscribe = lambda *_: subscribed.set()
        self._client.connect(LOOPBACK_HOST, self.port)
        self._client.loop_start()
        wait_until(subscribed.is_set)

    def stop(self):
        self._client.disconnect()
        self._client.loop_stop()
        self.process.terminate()
        self.process.wait()
