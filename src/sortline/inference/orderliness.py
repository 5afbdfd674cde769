"""The alignment of strands with a reference, in the cut-tobacco paper's three grades."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from sortline.errors import SortlineError, format_choice_hint
from sortline.ops.boxes import box_area, box_centers, box_sizes, compute_angle_difference
from sortline.structures.class_names import resolve_class_ids
from sortline.structures.detections import Detections

ORDERLINESS_GRADES = ("Excellent", "Good", "Poor")
# Axes differ by at most 90°, and the paper's directions by 180°.
DEFAULT_LIMITS_DEGREES = {"axis": (15.0, 30.0), "position": (30.0, 60.0)}


class OrderlinessGrade(TypedDict):
    degrees: float | None
    grade: str | None


@dataclass(frozen=True)
class Orderliness:
    """A rule that grades the mean angle between the strands and a reference as Excellent, Good or Poor.

    Attributes:
        reference: The name of the class whose angle is the reference. Give this or `direction`.
        direction: A fixed reference angle in degrees, counterclockwise from the right.
        limits: Two ascending angles in degrees. A mean below the first is Excellent, and one above the second
            is Poor. The default is (15, 30) for `axis` and (30, 60) for `position`.
        rule: `axis` uses each object's predicted axis. `position`, the paper's rule, uses the angle of the
            line from the image center to the object.

    Raises:
        SortlineError: If both or neither of `reference` and `direction` are given, or if `rule` or `limits`
            is invalid.

    Example:
        >>> orderliness = sortline.Orderliness(reference="steel support", limits=(10, 25))
        >>> line = sortline.Line("champion", orderliness=orderliness)
    """

    reference: str | None = None
    direction: float | None = None
    limits: Sequence[float] | None = None
    rule: str = "axis"

    def __post_init__(self) -> None:
        if (self.reference is None) == (self.direction is None):
            raise SortlineError(
                "Orderliness needs a reference class or a fixed direction, and not both; "
                f"got reference={self.reference!r} and direction={self.direction!r}."
            )
        if self.rule not in DEFAULT_LIMITS_DEGREES:
            raise SortlineError(
                f"Orderliness has no rule '{self.rule}'. {format_choice_hint(self.rule, DEFAULT_LIMITS_DEGREES)}"
            )
        if self.limits is not None and not (len(self.limits) == 2 and 0 < self.limits[0] < self.limits[1]):
            raise SortlineError(
                "Orderliness takes two limits in degrees, the lower first, such as 15 and 30; "
                f"got limits={self.limits!r}."
            )

    def get_reference_class_id(self, classes: Sequence[str]) -> int:
        if self.reference is None:
            return -1
        return resolve_class_ids([self.reference], classes, "The reference for orderliness")[0]

    def compute_mean_angle(
        self, objects: Detections, classes: Sequence[str], width: int, height: int
    ) -> float:
        """Compute the mean angle in degrees between the strands and the reference; NaN without either."""
        objects = objects.non_ignored
        is_reference = objects.class_id == self.get_reference_class_id(classes)
        angle = objects.angle
        if self.rule == "position":
            dx, dy = (box_centers(objects.xyxy) - [width / 2, height / 2]).T
            angle = np.degrees(np.arctan2(-dy, dx))
        reference_angle = self.direction
        if is_reference.any():
            index = (is_reference * box_area(objects.xyxy) * objects.score).argmax()
            # A reference that has no angle is taken to lie along the longer side of its box.
            reference_angle = (
                angle[index]
                if np.isfinite(angle[index])
                else 90 * int(box_sizes(objects.xyxy[index]).argmax())
            )
        strand_angles = angle[~is_reference & np.isfinite(angle)]
        if reference_angle is None or not len(strand_angles):
            return math.nan
        return float(
            compute_angle_difference(
                strand_angles, np.array(reference_angle), directed=self.rule == "position"
            ).mean()
        )

    def get_grade(self, degrees: float) -> str | None:
        excellent_limit, good_limit = self.limits or DEFAULT_LIMITS_DEGREES[self.rule]
        return (
            None
            if math.isnan(degrees)
            else ORDERLINESS_GRADES[(degrees >= excellent_limit) + (degrees > good_limit)]
        )

    def describe_angle(self, degrees: float) -> OrderlinessGrade:
        return {
            "degrees": None if math.isnan(degrees) else round(degrees, 2),
            "grade": self.get_grade(degrees),
        }
