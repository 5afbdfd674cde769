"""App configuration: saved views, colors and the Annotate tab."""

from collections.abc import Iterable, Sequence
from typing import Any

import fiftyone as fo
from fiftyone import ViewField as F
from fiftyone.core.odm.dataset import ActiveFields

from sortline.browse.documents import AXES_FIELD, GROUND_TRUTH_FIELD, IGNORED_FIELD, PREDICTIONS_FIELD
from sortline.browse.fields import CASE_FIELDS, ERRORS_FIELD, GROUPS_FIELD, HEATMAP_FIELD, SYNTHETIC_SPLIT
from sortline.data.qc.tags import (
    ANOMALIES_FIELD,
    DISAGREEMENTS_FIELD,
    EXCLUDE_TAG,
    RESOLVED_TAG,
    SUSPECTS_FIELD,
)
from sortline.evaluation.matching import CLASSIFICATION_ERROR

WORST_ERRORS_VIEW, ITEM_GROUPS_VIEW, SUGGESTED_FRAMES_VIEW, ALL_IMAGES_VIEW = (
    "worst errors",
    "item groups",
    "suggested frames",
    "all photos",
)
SUSPECT_VIEW, DISAGREEMENT_VIEW, ANOMALY_VIEW = "suspect labels", "labeller disagreements", "unusual items"
# The App opens on the first of these that is not empty.
INITIAL_VIEWS = (
    ITEM_GROUPS_VIEW,
    SUGGESTED_FRAMES_VIEW,
    WORST_ERRORS_VIEW,
    DISAGREEMENT_VIEW,
    ALL_IMAGES_VIEW,
)
CROP_VIEWS = {
    ERRORS_FIELD: WORST_ERRORS_VIEW,
    SUSPECTS_FIELD: SUSPECT_VIEW,
    DISAGREEMENTS_FIELD: DISAGREEMENT_VIEW,
    ANOMALIES_FIELD: ANOMALY_VIEW,
    GROUPS_FIELD: ITEM_GROUPS_VIEW,
}
FIELD_COLORS = {
    GROUND_TRUTH_FIELD: "#00873a",
    PREDICTIONS_FIELD: "#ff008c",
    IGNORED_FIELD: "#808080",
    AXES_FIELD: "#00873a",
    ERRORS_FIELD: "#c4006c",
    SUSPECTS_FIELD: "#a35f00",
    DISAGREEMENTS_FIELD: "#005ed1",
    ANOMALIES_FIELD: "#b34700",
    HEATMAP_FIELD: "#00e5ff",
    GROUPS_FIELD: "#6b3fd1",
}


def configure_app(dataset: Any, classes: Sequence[str]) -> None:
    set_annotation_classes(dataset, classes)
    for name in CASE_FIELDS:  # read-only, because a case's polyline is not an editable label
        dataset.update_label_schema(name, {"type": "polylines", "component": "text", "read_only": True})
    editable_fields = [GROUND_TRUTH_FIELD, IGNORED_FIELD]
    dataset.active_label_schemas = list(
        dict.fromkeys([*editable_fields, *CASE_FIELDS, *dataset.active_label_schemas])
    )
    config = dataset.app_config
    config.color_scheme = fo.ColorScheme(
        fields=[{"path": path, "fieldColor": color} for path, color in FIELD_COLORS.items()]
    )
    config.active_fields = ActiveFields(
        paths=[GROUND_TRUTH_FIELD, IGNORED_FIELD, AXES_FIELD, HEATMAP_FIELD, *CASE_FIELDS], exclude=False
    )
    dataset.save()
    for name, (description, view) in _build_saved_views(dataset).items():
        dataset.save_view(name, view, description=description, overwrite=True)


def set_annotation_classes(dataset: Any, classes: Sequence[str]) -> None:
    """Make the labels editable in the Annotate tab, with `classes` as the choices."""
    dataset.default_classes = list(classes)
    angle_attribute = {"name": "angle", "type": "float", "component": "text"}
    schema = {
        "type": "detections",
        "component": "dropdown",
        "classes": list(classes),
        "attributes": [angle_attribute],
    }
    for name in (GROUND_TRUTH_FIELD, IGNORED_FIELD):
        dataset.update_label_schema(name, schema)


def build_image_view(dataset: Any, include_heatmap: bool = False) -> Any:
    """Return a view of full images, without the case captions that would cover their labels.

    Only this view can show the heatmap: a patches view would zoom out to the heatmap's full extent.
    """
    return dataset.exclude_fields([*CASE_FIELDS, *([] if include_heatmap else [HEATMAP_FIELD])])


def _build_saved_views(dataset: Any) -> dict[str, tuple[str, Any]]:
    def build_crop_view(field: str) -> Any:
        patches = dataset.to_patches(field, other_fields=["image", "split"])
        return patches.match(~F(f"{field}.tags").contains(RESOLVED_TAG)).sort_by(
            f"{field}.severity", reverse=True
        )

    errors = build_crop_view(ERRORS_FIELD)
    image_view = build_image_view(dataset)
    caption_hint = "Captions read label → model."
    return {
        WORST_ERRORS_VIEW: (f"Every error on the test photos. {caption_hint}", errors),
        "missed": (f"The report's misses. {caption_hint}", errors.match(F(f"{ERRORS_FIELD}.miss"))),
        "false alarms": (
            f"The report's false alarms. {caption_hint}",
            errors.match(F(f"{ERRORS_FIELD}.false_alarm")),
        ),
        "wrong class": (
            f"Found, but named wrongly. {caption_hint}",
            errors.match(F(f"{ERRORS_FIELD}.kind") == CLASSIFICATION_ERROR),
        ),
        SUSPECT_VIEW: (
            f"Labels that are likely wrong, in all splits. {caption_hint}",
            build_crop_view(SUSPECTS_FIELD),
        ),
        DISAGREEMENT_VIEW: (
            "Captions read first → second labeller, whose axis is the shorter line.",
            build_crop_view(DISAGREEMENTS_FIELD),
        ),
        ANOMALY_VIEW: (
            "The items least like the training items. Captions give the label and the anomaly score.",
            build_crop_view(ANOMALIES_FIELD),
        ),
        ITEM_GROUPS_VIEW: (
            "Proposed items, similar ones together. Name each group.",
            build_crop_view(GROUPS_FIELD),
        ),
        SUGGESTED_FRAMES_VIEW: (
            "Model-labelled photos. Check their boxes and approve them.",
            image_view.match(F("model_labelled")).match_tags(EXCLUDE_TAG, bool=False),
        ),
        ALL_IMAGES_VIEW: (
            "Open one and choose Annotate to edit its boxes.",
            image_view.match(F("split") != SYNTHETIC_SPLIT),
        ),
        "synthetic scenes": ("Written by eed.mode: paper.", image_view.match(F("split") == SYNTHETIC_SPLIT)),
    }


def reload_crop_views(dataset: Any, fields: Iterable[str] = CASE_FIELDS) -> None:
    """Reload the patches views of `fields`. FiftyOne copies their boxes and does not sync the copy."""
    for field in fields:
        if dataset.has_saved_view(CROP_VIEWS[field]):
            dataset.load_saved_view(CROP_VIEWS[field]).reload()


def get_initial_view_slug(dataset: Any) -> str:
    for name in filter(dataset.has_saved_view, INITIAL_VIEWS):
        if len(dataset.load_saved_view(name)):
            return name.replace(" ", "-")
    return ""
