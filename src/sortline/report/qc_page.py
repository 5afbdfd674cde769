"""The QC page, which is written even when QC stops the pipeline."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from sortline.data.qc.review_queue import format_crop_filename
from sortline.io.csv_files import read_csv_columns
from sortline.report.page import write_page
from sortline.report.plots import plot_angle_histogram
from sortline.structures.issues import ValidationIssue

# These limits keep the page under a few megabytes. The page states when a list is truncated.
MAX_LISTED_DISAGREEMENTS, MAX_LISTED_ISSUES = 120, 200


class QcTemplateContext(TypedDict):
    """The variables of labels.html."""

    qc: Mapping[str, Any]
    findings: dict[tuple[str, str], list[str]]  # by action and kind
    disagreements: list[tuple[Mapping[str, Any], bytes]]  # a row of the review queue, and its JPEG crop
    angle_plot: str | None


def build_qc_context(report_directory: Path, summary: Mapping[str, Any]) -> QcTemplateContext:
    agreement = summary["agreement"] or {"worklist": [], "angle_pairs": 0}
    disagreements = [
        (row, (report_directory / format_crop_filename(index)).read_bytes())
        for index, row in enumerate(agreement["worklist"][:MAX_LISTED_DISAGREEMENTS])
    ]
    angle_plot = plot_angle_histogram(**agreement["angle_histogram"]) if agreement["angle_pairs"] else None
    grouped_issues = _load_grouped_issues(report_directory / "findings.csv")
    return QcTemplateContext(
        qc=summary, findings=grouped_issues, disagreements=disagreements, angle_plot=angle_plot
    )


def _load_grouped_issues(csv_path: Path) -> dict[tuple[str, str], list[str]]:
    grouped: dict[tuple[str, str], list[str]] = defaultdict(list)
    columns = ("action", "kind", "file", "message", "line")
    for _, (action, kind, file, message, line) in read_csv_columns(csv_path, columns):
        if len(grouped[action, kind]) < MAX_LISTED_ISSUES:
            grouped[action, kind].append(str(ValidationIssue("note", kind, file, message, int(line or 0))))
    return grouped


def write_qc_page(report_directory: Path, summary: Mapping[str, Any]) -> None:
    write_page(report_directory / "index.html", "qc.html", **build_qc_context(report_directory, summary))
