"""The annotated video."""

from pathlib import Path

from sortline.io.video import VideoWriter
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.worker import OutputWorker
from sortline.line.overlay import annotate_frame
from sortline.line.view import FrameSnapshot

MAX_PENDING_FRAMES = 8


class VideoOutput:
    name = "video"

    def __init__(self, path: Path, context: OutputContext) -> None:
        self._file = VideoWriter(path, context.fps)
        self._worker = OutputWorker(self._write_frame, MAX_PENDING_FRAMES, context)

    def send(self, update: OutputUpdate) -> None:
        if update.view:
            self._worker.put(update.view)

    def get_counters(self) -> dict[str, int]:
        return {"lost": self._worker.lost_count}

    def close(self) -> None:
        if self._worker.close():
            self._file.close()

    def _write_frame(self, snapshot: FrameSnapshot) -> None:
        self._file.write_frame(annotate_frame(snapshot))
