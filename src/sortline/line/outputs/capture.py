"""Capture of hard examples for labeling: each frame is saved as a JPEG with a COCO file of its detections."""

import json
import os
import re
from collections import Counter
from datetime import datetime
from pathlib import Path

from sortline.data.writing import to_coco
from sortline.inference.items import ANOMALY_THRESHOLD
from sortline.io import images
from sortline.io.files import write_bytes
from sortline.io.source import DataSource
from sortline.line.events import LineEvent
from sortline.line.outputs.base import OutputContext, OutputUpdate
from sortline.line.outputs.worker import OutputWorker
from sortline.line.view import FrameSnapshot
from sortline.ops.boxes import clip_boxes
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

CAPTURE_FORMAT_VERSION = 1
BUTTON_REASON = "button"
CAPTURE_FILE_PATTERN = re.compile(
    r"(\d{8}-\d{6}-\d{6}-(?:button|uncertain|anomaly|impurity|unfamiliar))\.(?:jpg|json)"
)
JPEG_QUALITY = 95
MAX_SCORE = 0.999  # a score under 1 marks a box as model-labeled
# Rate limit per capture reason, so that one burst or one reason cannot evict all other frames.
MAX_BURST_FRAMES = 20
CAPTURE_INTERVAL_SECONDS = 30
MAX_PENDING_FRAMES = 8
EDITED_AFTER_SECONDS = 5


class CaptureOutput:
    """At `max_bytes`, evicts the oldest automatically captured, unedited frames. Other files are never deleted."""

    name = "capture"

    def __init__(self, directory: Path, max_bytes: float, context: OutputContext) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._max_bytes = max_bytes
        self._context = context
        self._counters = dict.fromkeys(("kept", "skipped", "removed", "lost"), 0)
        self._is_requested = False
        self._pending_reason: str | None = None
        # By reason: the source timestamp from which a full burst is allowed again.
        self._burst_reset_times: dict[str, float] = {}
        self._captured_track_ids: set[int] = set()
        self._worker = OutputWorker(self._save_frame, MAX_PENDING_FRAMES, context)

    def request_capture(self) -> None:
        """Capture the next frame. Thread-safe."""
        self._is_requested = True

    def send(self, update: OutputUpdate) -> None:
        """Capture the frame if needed. A frame without inference lacks the newest items, so the next one is used."""
        snapshot = update.view
        if not snapshot:
            return
        self._pending_reason = self._pending_reason or self._find_capture_reason(update)
        snapshot = snapshot if snapshot.has_inference else snapshot.delayed_snapshot
        if not snapshot:
            return
        if self._is_requested:
            self._is_requested = False
            self._worker.put((snapshot, BUTTON_REASON))
        elif self._pending_reason:
            self._enqueue_if_allowed(snapshot, self._pending_reason)
        self._pending_reason = None

    def get_counters(self) -> dict[str, int]:
        return self._counters | {"lost": self._counters["lost"] + self._worker.lost_count}

    def close(self) -> None:
        self._worker.close()

    def _enqueue_if_allowed(self, snapshot: FrameSnapshot, reason: str) -> None:
        reset_time = max(self._burst_reset_times.get(reason, snapshot.time), snapshot.time)
        if reset_time - snapshot.time > (MAX_BURST_FRAMES - 1) * CAPTURE_INTERVAL_SECONDS:
            self._counters["skipped"] += 1
            return
        self._burst_reset_times[reason] = reset_time + CAPTURE_INTERVAL_SECONDS
        self._captured_track_ids = {item.id for item in snapshot.items}
        self._worker.put((snapshot, reason))

    def _find_capture_reason(self, update: OutputUpdate) -> str | None:
        """Return None for a dark or blurred frame: all of its items are uncertain, but it is useless for training."""
        if update.state not in ("ok", "unfamiliar"):
            return None
        reason = next(filter(None, map(self._find_event_reason, update.events)), None)
        return "unfamiliar" if reason and update.state == "unfamiliar" else reason

    def _find_event_reason(self, event: LineEvent) -> str | None:
        if event["event"] == "impurity":
            return "impurity"
        if event["event"] != "item" or event["id"] in self._captured_track_ids:
            return None
        if (event["anomaly_score"] or 0) > ANOMALY_THRESHOLD:
            return "anomaly"
        return "uncertain" if event["uncertain"] else None

    def _save_frame(self, job: tuple[FrameSnapshot, str]) -> None:
        snapshot, reason = job
        image_path = self._directory / f"{datetime.now():%Y%m%d-%H%M%S-%f}-{reason}.jpg"
        jpeg_bytes = images.encode_jpeg(snapshot.image, JPEG_QUALITY)
        label_bytes = _serialize_labels(snapshot, image_path, reason)
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._delete_oldest_frames(len(jpeg_bytes) + len(label_bytes))
            write_bytes(_get_labels_path(image_path), label_bytes)
            write_bytes(image_path, jpeg_bytes)
        except OSError as error:
            self._counters["lost"] += 1
            self._context.report_error(
                self.name, f"No more frames can be kept in {self._directory}: {error.strerror or error}."
            )
            return
        self._counters["kept"] += 1
        self._context.clear_error(self.name, f"Frames are kept in {self._directory} again.")

    def _delete_oldest_frames(self, required_bytes: int) -> None:
        """Free `required_bytes`. The directory is listed on each call, because users remove frames from it."""
        bytes_by_stem: Counter[str] = Counter()
        for entry in os.scandir(self._directory):
            match = CAPTURE_FILE_PATTERN.fullmatch(entry.name)
            if match:
                bytes_by_stem[match[1]] += entry.stat().st_size
        excess_bytes = bytes_by_stem.total() + required_bytes - self._max_bytes
        evicted_paths = []
        for stem in sorted(bytes_by_stem):
            image_path = self._directory / f"{stem}.jpg"
            if excess_bytes <= 0:
                break
            if not stem.endswith(BUTTON_REASON) and not _is_edited(image_path):
                evicted_paths.append(image_path)
                excess_bytes -= bytes_by_stem[stem]
        if excess_bytes > 0:
            raise OSError("it is full. Remove some, or raise --capture-limit")
        for image_path in evicted_paths:
            image_path.unlink(missing_ok=True)
            _get_labels_path(image_path).unlink(missing_ok=True)
            self._counters["removed"] += 1


def _get_labels_path(image_path: Path) -> Path:
    return image_path.with_suffix(".json")


def _is_edited(image_path: Path) -> bool:
    """Return whether the labels of `image_path` were modified after the capture."""
    try:
        return (
            _get_labels_path(image_path).stat().st_mtime > image_path.stat().st_mtime + EDITED_AFTER_SECONDS
        )
    except FileNotFoundError:
        return False


def _serialize_labels(snapshot: FrameSnapshot, image_path: Path, reason: str) -> bytes:
    height, width = snapshot.image.shape[:2]
    items = [item for item in snapshot.items if item.name in snapshot.classes]
    detections = Detections.from_arrays(
        [clip_boxes(item.xyxy, width, height) for item in items],
        [snapshot.classes.index(item.name) for item in items],
        [min(item.score, MAX_SCORE) for item in items],
        [item.angle for item in items],
    )
    dataset = Dataset(
        DataSource(image_path.parent),
        list(snapshot.classes),
        [ImageRecord(image_path.name, "", width, height, detections)],
    )
    coco = to_coco(dataset, include_scores=True)
    coco["info"] = {
        "description": "Model-labelled. Check and approve it in `sortline browse`.",
        "format": CAPTURE_FORMAT_VERSION,
        "reason": reason,
        "frame": snapshot.frame_index,
        "time": snapshot.time,
        "impurities": [box.round(1).tolist() for box in snapshot.impurities],
    }
    return json.dumps(coco, ensure_ascii=False).encode()
