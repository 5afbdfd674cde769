"""JSON schemas of the inter-annotator agreement results."""

from typing import NotRequired, TypedDict


class AngleHistogram(TypedDict):
    edges: tuple[int, ...]
    counts: list[int]


class PairAgreementMetrics(TypedDict):
    """Agreement metrics of two annotation sets. Angles are in degrees; a metric with no samples is None."""

    first: NotRequired[str]
    second: NotRequired[str]
    photos: int
    matched: int
    only_first: int
    only_second: int
    found_by_both: float | None
    iou_mean: float | None
    classes: list[str]
    confusion: list[list[int]]
    class_disagreements: int
    kappa: float | None
    angle_pairs: int
    angle_mean: float | None
    angle_std: float | None
    angle_disagreements: int
    angle_histogram: AngleHistogram


class ReviewQueueRow(TypedDict):
    """One disagreement in the review queue."""

    photo: str
    reason: str
    first_class: str | None
    second_class: str | None
    degrees_apart: float | None
    xyxy: list[float]


class AgreementSummary(TypedDict):
    """Means over all annotator pairs. With one pair, it also has the keys of `PairAgreementMetrics`."""

    found_by_both: float | None
    iou_mean: float | None
    kappa: float | None
    angle_mean: float | None
    pairs: list[PairAgreementMetrics]
    worklist: list[ReviewQueueRow]
    set_aside: NotRequired[list[str]]
