"""Events as JSON Lines on standard output."""

import json
import sys

from sortline.line.events import LineEvent
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.worker import OutputWorker

MAX_PENDING_EVENTS = 10_000


class JsonLinesOutput:
    name = "stdout"

    def __init__(self, context: OutputContext) -> None:
        # Bypass `sys.stdout`, whose lock a blocked thread would hold during interpreter shutdown.
        self._stream = open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._worker = OutputWorker(self._write_event, MAX_PENDING_EVENTS, context)

    def send(self, update: OutputUpdate) -> None:
        for event in update.events:
            self._worker.put(event)

    def get_counters(self) -> dict[str, int]:
        return {"lost": self._worker.lost_count}

    def close(self) -> None:
        self._worker.close()

    def _write_event(self, event: LineEvent) -> None:
        line = f"{json.dumps(event, ensure_ascii=False)}\n".encode(errors="backslashreplace")
        while line:
            line = line[self._stream.write(line) :]
