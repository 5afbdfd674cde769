"""The interface between `WatchLoop` and its outputs."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sortline.line.events import HealthState, LineEvent, NoticeEvent, create_notice
from sortline.line.view import FrameSnapshot


@dataclass(frozen=True)
class OutputUpdate:
    events: Sequence[LineEvent]
    view: FrameSnapshot | None  # None while a live source gives no frame, and for the summary
    state: HealthState = "ok"
    dropped_count: int = 0  # total dropped frames


@dataclass
class OutputContext:
    """State shared by the main loop and its outputs."""

    is_live: bool
    fps: float  # frame rate of the source
    is_stopping: bool = False  # set by the signal handler
    notices: deque[NoticeEvent] = field(default_factory=deque)
    errors: dict[str, str] = field(default_factory=dict)  # active error messages, by output name

    def add_notice(self, message: str) -> None:
        """Queue a notice for the next update. Thread-safe."""
        self.notices.append(create_notice(message))

    def report_error(self, output_name: str, message: str) -> None:
        """Set the active error of an output, after each failed retry. Only a changed `message` adds a notice."""
        if self.errors.get(output_name) != message:
            self.errors[output_name] = message
            self.add_notice(message)

    def clear_error(self, output_name: str, message: str) -> None:
        if self.errors.pop(output_name, None):
            self.add_notice(message)

    @property
    def can_block(self) -> bool:
        """Whether a slow output may apply backpressure: true only for a recording that is not stopping."""
        return not (self.is_live or self.is_stopping)


class LineOutput(Protocol):
    name: str  # its key in the summary

    def send(self, update: OutputUpdate) -> None:
        """Handle `update`, without blocking unless `OutputContext.can_block`. An exception ends `watch`.

        Called for each frame, and several times per second while there is none. The last update has the summary.
        """

    def get_counters(self) -> dict[str, int]:
        """Return the counters for the summary, such as the number of lost events."""

    def close(self) -> None:
        """Flush pending work, within about 2 seconds unless `OutputContext.can_block`."""
