"""Field names of the FiftyOne dataset, and accessors that avoid FiftyOne's slow label classes."""

import json
from typing import Any

from sortline.browse.documents import GROUND_TRUTH_FIELD, IGNORED_FIELD, PREDICTIONS_FIELD, Document
from sortline.data.qc.tags import ANOMALIES_FIELD, DISAGREEMENTS_FIELD, SUSPECTS_FIELD

ERRORS_FIELD, GROUPS_FIELD = "mistakes", "groups"
# Each box of these fields is one review case, displayed as a crop.
CASE_FIELDS = (ERRORS_FIELD, SUSPECTS_FIELD, DISAGREEMENTS_FIELD, ANOMALIES_FIELD, GROUPS_FIELD)
BOX_FIELDS = (GROUND_TRUTH_FIELD, PREDICTIONS_FIELD, IGNORED_FIELD, *CASE_FIELDS)
HEATMAP_FIELD = "unusual_heat"  # saliency map of each anomalous item
# A dict field, hidden in the App, with the per-sample state that `EditSaver` needs.
METADATA_FIELD = "sortline"
# Values of `split` in addition to train, val and test.
SUGGESTED_SPLIT, APPROVED_SPLIT, SYNTHETIC_SPLIT, UNLABELED_SPLIT, UNUSED_SPLIT = (
    "suggested", "approved", "synthetic", "unlabelled", "not used",
)  # fmt: skip


def load_sample_documents(view: Any) -> list[Document]:
    """Load the samples of `view` as raw MongoDB documents."""
    import fiftyone as fo

    return list(view.values("id", expr=fo.ViewExpression("$$ROOT")))


def get_label_list_path(field: str) -> str:
    """Return the path of the label list in `field`. A case is a polyline: up to two boxes and their axes."""
    return f"{field}.{'polylines' if field in CASE_FIELDS else 'detections'}"


def get_label_documents(sample: Document, field: str) -> list[Document]:
    return list((sample.get(field) or {}).get(get_label_list_path(field).partition(".")[2]) or [])


def get_bounding_box(label: Document) -> list[float]:
    """Return the normalized (left, top, width, height) of a detection, or of a review case's object."""
    return list(label.get("bounding_box") or json.loads(label["case"])["box"])
