"""The ejector lane and delay of each reject, and the register table that is written to the PLC."""

import math
from collections import deque
from dataclasses import dataclass

from sortline.errors import SortlineError
from sortline.line.events import LineCrossing
from sortline.line.view import FrameSnapshot

SLOT_COUNT = 16
REGISTERS_PER_SLOT = 4
MAX_REGISTER_VALUE = 0xFFFF
SLOT_HOLD_SECONDS = 0.05  # minimum time for the PLC to read a slot before it is reused


@dataclass(frozen=True)
class EjectorConfig:
    """A row of ejectors across the belt."""

    lanes: int = 1
    distance: float | None = None  # pixels past the counting line; None is the end of the region
    lead: float = 0.0  # seconds to fire early

    def __post_init__(self) -> None:
        if not math.isfinite(self.lead + (self.distance or 0)):
            flag, value = ("distance", self.distance) if math.isfinite(self.lead) else ("lead", self.lead)
            raise SortlineError(f"--reject-{flag} must be a finite number, got {value}.")

    def compute_lane_and_delay(self, event: LineCrossing, snapshot: FrameSnapshot) -> tuple[int, float]:
        """Return the lane (from 1, at the region's top or left) and the delay in seconds from the event's time.

        The delay is infinite for an item that moves at least as fast across the belt as along it.
        """
        velocity = event["velocity"]
        travel_axis = snapshot.line[0] if snapshot.line else int(abs(velocity[1]) > abs(velocity[0]))
        lateral_axis = 1 - travel_axis
        position = (event["x"], event["y"])
        lateral_fraction = (
            position[lateral_axis] - snapshot.region.bounds[lateral_axis]
        ) / snapshot.region.extent[lateral_axis]
        lane = min(max(int(lateral_fraction * self.lanes), 0), self.lanes - 1) + 1
        speed = velocity[travel_axis]
        if abs(speed) <= abs(velocity[lateral_axis]):
            return lane, math.inf
        if self.distance is None:
            ejector_position = snapshot.region.bounds[travel_axis + 2 * (speed > 0)]
        else:
            ejector_position = (snapshot.line[1] if snapshot.line else position[travel_axis]) + math.copysign(
                self.distance, speed
            )
        return lane, float((ejector_position - position[travel_axis]) / speed) - self.lead


@dataclass
class ScheduledReject:
    due_time: float  # by `perf_counter`; on Windows, `monotonic` moves in steps of 16 ms
    lane: int
    class_code: int  # class index + 1, or 0 for an impurity
    sequence_number: int = 0
    confirmed_at: float | None = None


class RejectTable:
    """The scheduled rejects, each with its remaining delay.

    Each write contains the entire table. Writes are therefore idempotent, a restarted PLC receives the rejects
    again, and an expired reject is never written.
    """

    def __init__(self) -> None:
        self.pending: deque[ScheduledReject] = deque()  # another thread may append
        self.last_sequence_number = 0
        self.sent_count = 0
        self.lost_count = 0
        self._slots: list[ScheduledReject | None] = [None] * SLOT_COUNT

    @property
    def unconfirmed_count(self) -> int:
        return len(self.pending) + sum(reject.confirmed_at is None for reject in filter(None, self._slots))

    def build_registers(self, now: float) -> list[int]:
        """Return four registers per slot: sequence number, lane, delay in ms and class code; zeros if empty."""
        self.update(now)
        registers = []
        for reject in self._slots:
            if reject:
                registers += [
                    reject.sequence_number,
                    reject.lane,
                    math.ceil(1000 * (reject.due_time - now)),
                    reject.class_code,
                ]
            else:
                registers += [0] * REGISTERS_PER_SLOT
        return registers

    def confirm_write(self, now: float) -> None:
        """Record that the PLC acknowledged the last result of `build_registers`."""
        for reject in filter(None, self._slots):
            if reject.confirmed_at is None:
                reject.confirmed_at = now
                self.sent_count += 1

    def update(self, now: float) -> None:
        """Drop expired rejects and assign pending ones to free slots. `now` is a `perf_counter` time."""
        for index, reject in enumerate(self._slots):
            if reject and reject.due_time <= now:
                self.lost_count += reject.confirmed_at is None
                self._slots[index] = None
        while self.pending:
            if not 0 < 1000 * (self.pending[0].due_time - now) <= MAX_REGISTER_VALUE:
                self.pending.popleft()
                self.lost_count += 1
                continue
            slot_index = min(range(SLOT_COUNT), key=self._get_slot_release_time)
            if self._get_slot_release_time(slot_index) > now:
                break
            self.last_sequence_number = self.last_sequence_number % MAX_REGISTER_VALUE + 1
            self.pending[0].sequence_number = self.last_sequence_number
            self._slots[slot_index] = self.pending.popleft()

    def _get_slot_release_time(self, slot_index: int) -> float:
        reject = self._slots[slot_index]
        if not reject:
            return -math.inf
        return math.inf if reject.confirmed_at is None else reject.confirmed_at + SLOT_HOLD_SECONDS
