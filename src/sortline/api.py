"""The public Python API; see docs/python.md. Slow imports are deferred to the calls that need them."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sortline.errors import SortlineError
from sortline.inference.detector import ImageLike, OnnxDetector
from sortline.inference.measurement import PixelScale, SizeEstimator, SizeLimits
from sortline.inference.orderliness import Orderliness
from sortline.io.files import is_regular_file, path_exists
from sortline.line.belt import AreaScanProcessor
from sortline.line.events import LineEvent, SummaryEvent
from sortline.line.impurities.settings import ImpuritySettings
from sortline.line.inspection import InspectionRules
from sortline.line.line_scan import LineScanProcessor
from sortline.pipeline import paths
from sortline.registry.history import ChampionHistory, compute_file_sha256
from sortline.structures.dataset import Dataset

if TYPE_CHECKING:
    from sortline.data.loading.loader import LoadResult

logger = logging.getLogger(__name__)

type PathLike = str | os.PathLike[str]

__all__ = ["Detector", "Line", "Orderliness", "SortlineError", "agree", "read_labels", "write_labels"]


class Detector(OnnxDetector):
    """An exported object detector.

    `predict(image, confidence=None, mm_per_px=None, size_limits=None)` returns the detections in an image.
    `classes` lists the class names.

    Args:
        model: Path of an exported .onnx file or, inside a project, a registry alias or version number, such
            as `"champion"` or `3`.
        runtime: `"onnx"`, `"openvino"`, `"int8"`, `"cuda"` or `"tensorrt-fp16"`. If None, the fastest usable
            runtime is selected on the first image.

    Raises:
        SortlineError: If `model` does not exist or was not exported by Sortline, or `runtime` is unknown,
            is not installed, or did not pass validation for this model.

    Example:
        >>> detector = sortline.Detector("champion")
        >>> for detection in detector.predict("photo.jpg"):
        ...     print(detection.name, detection.score, detection.xyxy, detection.reject)
    """

    def __init__(self, model: PathLike | int, runtime: str | None = None) -> None:
        super().__init__(resolve_model_path(str(model)), runtime)


class Line:
    """The processing loop of `sortline watch`, for frames that your own code acquires.

    Args:
        model: A `Detector`, or the `model` argument for one.
        region: Region of interest in pixels, as `(left, top, right, bottom)` or a polygon's
            `(x, y, x, y, ...)`. If None, the full frame.
        line: Position of the counting line, strictly between 0 (the region's start in the direction of
            travel) and 1 (its end). Not used with `line_scan`.
        decisive: Class names for which one confident detection decides an item's class.
        impurities: Whether to detect impurities, or the path of settings from `sortline fit-impurities`.
            Not used with `line_scan`.
        orderliness: Overrides the orderliness settings stored in the model.
        line_scan: Whether the frames come from a line-scan camera, so that each starts where the previous
            one ends. Call `finish` after the last frame.
        every_frame: Whether to run detection on every frame, even if the belt has hardly moved. Only
            two-stage models skip frames, and never with `line_scan`.
        reject_uncertain: Whether to reject items whose class is uncertain.
        mm_per_px: Millimeters per pixel, as one number or an `(x, y)` pair. If given, each item is measured.
        size_limits: `(minimum, maximum)` by size name, such as `{"length_mm": (20, 35)}`; None disables a
            bound. Items outside the limits are rejected. Requires `mm_per_px`.

    Raises:
        SortlineError: If the model cannot be loaded, `decisive` or `orderliness` names an unknown class, or
            `line`, `mm_per_px` or `size_limits` is invalid.

    Example:
        >>> line = sortline.Line("champion", region=(0, 40, 640, 360), decisive=["open"])
        >>> for frame in frames:
        ...     for event in line.step(frame):
        ...         print(event)
    """

    def __init__(
        self,
        model: PathLike | int | Detector,
        region: Sequence[float] | None = None,
        line: float = 0.5,
        decisive: str | Sequence[str] = (),
        impurities: bool | PathLike = True,
        orderliness: Orderliness | None = None,
        *,
        line_scan: bool = False,
        every_frame: bool = False,
        reject_uncertain: bool = False,
        mm_per_px: PixelScale | None = None,
        size_limits: SizeLimits | None = None,
    ) -> None:
        if isinstance(impurities, bool):
            impurity_settings = ImpuritySettings() if impurities else None
        else:
            impurity_settings = ImpuritySettings.load(Path(impurities))
        detector = model if isinstance(model, Detector) else Detector(model)
        decisive_classes = [decisive] if isinstance(decisive, str) else decisive
        rules = InspectionRules(
            decisive_classes, reject_uncertain, orderliness, SizeEstimator.from_scale(mm_per_px, size_limits)
        )
        self._belt = (
            LineScanProcessor(detector, region, rules)
            if line_scan
            else AreaScanProcessor(detector, region, line, impurity_settings, rules, every_frame)
        )

    def step(self, frame: ImageLike, time: float | None = None, number: int | None = None) -> list[LineEvent]:
        """Process the next frame.

        Args:
            frame: A path, an encoded image's bytes, a Pillow image, an RGB array of shape (height, width, 3)
                or a grayscale array. Convert OpenCV's BGR arrays with `frame[..., ::-1]`.
            time: The camera's timestamp in seconds, which speeds and alarms are computed from. If None, the
                current time.
            number: The camera's frame counter, in which a gap indicates dropped frames. If None, the
                previous number plus 1.

        Returns:
            The frame's events, as dicts; see "Events" in docs/line.md.

        Raises:
            SortlineError: If `frame` is not a valid image, or `region` is invalid. `region` is validated on
                the first frame.

        Example:
            >>> events = line.step(frame, time=12.48, number=312)
            >>> rejects = [event for event in events if event.get("reject")]
        """
        return self._belt.step(frame, time, number)

    def finish(self) -> list[LineEvent]:
        """Flush the pending events after the last frame of a line-scan camera.

        Returns:
            The events of the items that the last frame's edge truncates. Empty without `line_scan`.

        Example:
            >>> line = sortline.Line("champion", line_scan=True)
            >>> events = [event for frame in frames for event in line.step(frame)]
            >>> events += line.finish()
        """
        return self._belt.finish()

    def use(self, detector: Detector) -> None:
        """Replace the model between two frames. Tracks and counts are preserved, matched by class name.

        Args:
            detector: The model for the following frames.

        Raises:
            SortlineError: If `detector` lacks a class that `decisive` or `orderliness` names.

        Example:
            >>> line.use(sortline.Detector("champion"))
        """
        self._belt.use(detector)

    def summary(self) -> SummaryEvent:
        """Return the cumulative counts.

        Returns:
            A `summary` event, with the number of `frames`, the item `counts` by class name, and the
            `impurities` and `orderliness` counts, each None if it is not measured.

        Example:
            >>> print(line.summary()["counts"])
        """
        return self._belt.summary()


def resolve_model_path(model: str) -> Path:
    """Return the .onnx path for `model`, which is a path, a registry alias or a version number."""
    path = Path(model)
    if is_regular_file(path) or path.suffix or len(path.parts) > 1:
        return path
    root = paths.find_project_root()
    # Resolve the champion without MLflow, so that the line starts without the package or its server.
    if model == "champion" and path_exists(root / paths.CHAMPION):
        with suppress(SortlineError):  # a corrupt history must not stop the line
            if ChampionHistory(root / paths.CHAMPION_HISTORY).champion not in (
                None,
                compute_file_sha256(root / paths.CHAMPION),
            ):
                logger.warning(
                    f"Warning: {paths.CHAMPION} is not the champion in git. See `sortline registry list`."
                )
        return root / paths.CHAMPION
    from sortline.pipeline.workspace import Workspace
    from sortline.project import versions

    return versions.resolve_model_file(Workspace.from_project(root), model)


def read_labels(
    path: PathLike,
    sixth_column: str = "auto",
    rename: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
    keep_empty: bool = False,
) -> "LoadResult":  # noqa: UP037 (`inspect.signature` evaluates annotations)
    """Load and validate a dataset in any supported label format.

    Args:
        path: Directory or zip file of images and labels.
        sixth_column: Meaning of the sixth column of YOLO rows: `"degrees"`, `"radians"`, `"confidence"` or
            `"id"`. `"auto"` infers it.
        rename: Maps class names to new names. Classes with the same new name are merged.
        ignore: Names of classes to treat as background.
        keep_empty: Whether to keep images that have no labeled objects but appear to contain some.

    Returns:
        A result whose `dataset` has the usable images (`dataset.photos`) and the class names
        (`dataset.classes`), and whose `findings` lists everything that was fixed or excluded.

    Raises:
        SortlineError: If `path` does not exist or has no usable labels, `rename` or `ignore` names an unknown
            class, or `"auto"` cannot infer the sixth column.

    Example:
        >>> result = sortline.read_labels("photos")
        >>> for record in result.dataset.photos:
        ...     print(record.path, record.objects.xyxy, record.objects.class_id)
        >>> print(*result.findings)
    """
    from sortline.data.loading.loader import LoadOptions
    from sortline.data.qc.directories import validate_directory

    return validate_directory(Path(path), LoadOptions(sixth_column, rename or {}, ignore), keep_empty)


def write_labels(dataset: Dataset, to: str, output: PathLike) -> list[str]:
    """Write the labels of a dataset in COCO, YOLO or Pascal VOC format.

    Args:
        dataset: The `dataset` of a `read_labels` result.
        to: `"coco"`, `"yolo"` or `"voc"`.
        output: Output directory or, for COCO, a .json file.

    Returns:
        One sentence for each kind of information that the format cannot store.

    Raises:
        SortlineError: If `to` is not a supported format, or `output` is inside the dataset's source.

    Example:
        >>> dataset = sortline.read_labels("photos").dataset
        >>> sortline.write_labels(dataset, "coco", "labels.json")
        []
    """
    from sortline.data import writing

    return writing.write_labels(dataset, to, Path(output))


def agree(
    *labellings: PathLike,
    directed: bool = False,
    degrees: float = 5,
    sixth_column: str = "auto",
    output: PathLike | None = None,
) -> dict[str, Any]:
    """Compute the inter-annotator agreement between annotation sets of the same images.

    Args:
        *labellings: Paths of two or more annotation sets, or of one Label Studio export with two annotations
            per task.
        directed: Whether an object's head and tail differ, so that angles differ by up to 180°, not 90°.
        degrees: Angle difference above which a matched pair goes in the review queue.
        sixth_column: As in `read_labels`.
        output: Directory for the review queue and its images. If None, nothing is written.

    Returns:
        The dict that `sortline agree --json` prints: the means `found_by_both`, `iou_mean`, `kappa` (Cohen's)
        and `angle_mean` (degrees), each pair's metrics in `pairs`, and the review queue in `worklist`.

    Raises:
        SortlineError: If there are fewer than two annotation sets, one has no usable labels, they have no
            image in common, or `output` is inside one of them.

    Example:
        >>> agreement = sortline.agree("first", "second", output="review")
        >>> print(agreement["kappa"], len(agreement["worklist"]))
    """
    from sortline.data.loading.loader import LoadOptions
    from sortline.data.qc.directories import compute_directory_agreement

    directories = list(map(Path, labellings))
    return dict(
        compute_directory_agreement(
            directories, LoadOptions(sixth_column), directed, degrees, Path(output) if output else None
        )
    )
