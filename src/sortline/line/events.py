"""Event schemas of the line. Each event is one line of JSON; docs/line.md describes the fields."""

from typing import Literal, NotRequired, TypedDict

from sortline.inference.orderliness import OrderlinessGrade

HealthState = Literal[
    "ok", "dark", "bright", "blurred", "frozen", "lost", "behind", "no-overlap", "unfamiliar"
]


class FrameTimestamp(TypedDict):
    frame: int
    time: float  # seconds into a recording; Unix time for a live source


class LineCrossing(FrameTimestamp):
    """An object at the counting line. Positions are in pixels, and speeds in pixels per second."""

    id: int
    x: float
    y: float
    xyxy: list[float]
    angle: float | None
    velocity: list[float]
    speed: float


_ClassField = TypedDict("_ClassField", {"class": str})


class ItemDecision(_ClassField):
    score: float
    uncertain: bool
    anomaly_score: float | None
    reject: bool
    reasons: list[str]  # reject reasons


class ItemEvent(LineCrossing, ItemDecision):
    event: Literal["item"]
    count: int  # running count of its class
    # Only with a pixel scale (`--mm-per-px`).
    length_mm: NotRequired[float]
    width_mm: NotRequired[float]
    area_mm2: NotRequired[float]
    truncated: NotRequired[bool]


class ImpurityEvent(LineCrossing):
    event: Literal["impurity"]
    reject: bool
    reasons: list[str]


class OrderlinessEvent(FrameTimestamp, OrderlinessGrade):
    event: Literal["orderliness"]
    recent: OrderlinessGrade


class HealthEvent(FrameTimestamp):
    event: Literal["health"]
    state: HealthState
    message: str


class NoticeEvent(TypedDict):
    event: Literal["notice"]
    message: str
    frame: NotRequired[int]
    time: NotRequired[float]
    dropped: NotRequired[int]


class SummaryEvent(TypedDict):
    event: Literal["summary"]
    frames: int
    counts: dict[str, int]
    impurities: int | None
    orderliness: dict[str, int] | None
    # Added by `WatchLoop`.
    runtime: NotRequired[str | None]
    detected: NotRequired[int]
    dropped: NotRequired[int]
    fps: NotRequired[float]
    outputs: NotRequired[dict[str, dict[str, int]]]


type LineEvent = ItemEvent | ImpurityEvent | OrderlinessEvent | HealthEvent | NoticeEvent | SummaryEvent


def create_notice(message: str) -> NoticeEvent:
    return {"event": "notice", "message": message}
