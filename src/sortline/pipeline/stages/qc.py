"""Quality control: lint the labels, measure inter-annotator agreement, apply corrections, and fail on errors."""

import logging
from dataclasses import astuple, replace

from sortline.data.loading.image_stats import apply_common_white_level, compute_missing_stats
from sortline.data.loading.loader import LoadOptions, LoadResult, keep_unfinished_images, load_source
from sortline.data.loading.stats_cache import open_stats_cache
from sortline.data.parquet import write_dataset
from sortline.data.qc.agreement import aggregate_agreements, compute_agreement
from sortline.data.qc.agreement_metrics import AgreementSummary
from sortline.data.qc.corrections import apply_corrections, exclude_images
from sortline.data.qc.edits import apply_edits, parse_edits
from sortline.data.qc.gate import find_qc_failures, format_qc_headline
from sortline.data.qc.lint import lint_dataset
from sortline.data.qc.review_queue import compute_unresolved_agreement, write_review_queue
from sortline.data.qc.sampling import write_annotation_sample
from sortline.data.qc.summary import DatasetOverview, summarize_dataset
from sortline.data.qc.tags import DISAGREEMENTS_FIELD, ResolvedBoxes
from sortline.errors import SortlineError
from sortline.io.csv_files import write_csv
from sortline.io.files import read_json, write_json
from sortline.io.serialization import get_stored_names
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace, read_issues
from sortline.report.qc_page import write_qc_page
from sortline.structures.issues import ValidationIssue

logger = logging.getLogger(__name__)


class QcSummary(DatasetOverview):
    """reports/qc/summary.json"""

    agreement: AgreementSummary | None
    second_sample: int
    stop: list[str]
    verdict: str
    model_labelled: int
    settled: list[list[str]]


def run(workspace: Workspace) -> None:
    qc = workspace.params.qc
    options = LoadOptions.from_ingest_params(workspace.params.ingest)
    review = read_json(workspace / paths.REVIEW_LIST)
    ingested = workspace.load_dataset(paths.INGESTED_DATASET)
    issues = read_issues(workspace / paths.INGEST_ISSUES)
    if qc.keep_empty_photos:
        ingested, issues = keep_unfinished_images(ingested, issues)
    with open_stats_cache(workspace.state_directory) as stats_by_hash:
        compute_missing_stats(ingested, stats_by_hash)

        def load_review_source(name: str, directory: str) -> LoadResult:
            return load_source(
                DataSource(workspace.resolve_path(directory)), options, review[name], stats_by_hash, ingested
            )

        corrections = load_review_source("corrections", qc.corrections)
        second_annotations = (
            load_review_source("second", review["second_folder"]) if review["second"] else None
        )
        dataset, corrected_paths, correction_issues = apply_corrections(ingested, corrections, stats_by_hash)
        edits = parse_edits(review["edits"], workspace.source.approved_source.directory)
        dataset, edit_issues = apply_edits(dataset, edits, corrected_paths, options, stats_by_hash)
    dataset = dataset.with_images(apply_common_white_level(dataset, stats_by_hash))  # for the approved frames
    dataset, exclusion_issues = exclude_images(dataset, set(review["excluded"]))
    resolved_paths = corrected_paths | {issue.image_path for issue in (*edit_issues, *exclusion_issues)}
    # A correction from an external tool resolves its entire image; `sortline browse` resolves objects individually.
    unresolved_images = dataset.with_images(
        [record for record in dataset if record.path not in corrected_paths]
    )
    dataset, lint_issues = lint_dataset(dataset, stats_by_hash)
    issues = [issue for issue in issues if issue.image_path not in resolved_paths]
    issues += [
        issue
        for issue in correction_issues
        if issue.action != "photo set aside" or issue.image_path not in resolved_paths
    ]
    issues += [*edit_issues, *exclusion_issues, *lint_issues]

    agreement = unresolved_summary = None
    if second_annotations:
        issues += [
            replace(issue, action="note", kind="second labelling", image_path="")
            for issue in second_annotations.findings
        ]
        agreement = aggregate_agreements(
            [
                compute_agreement(
                    ingested, second_annotations.dataset, qc.directed_angles, qc.reconcile_degrees
                )
            ]
        )
        resolved_boxes = ResolvedBoxes(review["settled"], DISAGREEMENTS_FIELD)
        unresolved_agreement = compute_unresolved_agreement(
            unresolved_images,
            second_annotations.dataset,
            resolved_boxes,
            qc.directed_angles,
            qc.reconcile_degrees,
        )
        if unresolved_agreement:
            write_review_queue(workspace / paths.QC_REPORT, unresolved_agreement)
            unresolved_summary = aggregate_agreements([unresolved_agreement])
        agreement["pairs"] = []
        agreement["worklist"] = unresolved_summary["worklist"] if unresolved_summary else []
    failures = find_qc_failures(len(dataset), issues, unresolved_summary, qc)
    failures += [
        f"A correction cannot be read, so its photos would train on their old labels: {issue}"
        for issue in correction_issues
        if issue.action == "file set aside"
    ]
    overview = summarize_dataset(dataset, issues)
    summary = QcSummary(
        **overview,
        agreement=agreement,
        second_sample=write_annotation_sample(
            dataset, workspace / paths.SECOND_SAMPLE, workspace / paths.LABELING_QUEUE / "second"
        ),
        stop=failures,
        verdict=format_qc_headline(failures, overview["warnings"]),
        model_labelled=sum(record.is_model_labeled for record in dataset),
        settled=review["settled"],
    )
    _write_report(workspace, summary, issues)
    if failures:
        raise SortlineError(
            f"QC stopped the pipeline. {' '.join(failures)} See {paths.QC_REPORT / 'index.html'}."
        )
    classes = [name for name, count in summary["classes"].items() if count]
    write_dataset(workspace / paths.VALIDATED_DATASET, dataset.with_classes(classes))


def _write_report(workspace: Workspace, summary: QcSummary, issues: list[ValidationIssue]) -> None:
    write_json(workspace / paths.QC_SUMMARY, summary)
    columns = list(get_stored_names(ValidationIssue).values())
    write_csv(workspace / paths.QC_REPORT / "findings.csv", columns, map(astuple, issues))
    write_qc_page(workspace / paths.QC_REPORT, dict(summary))
    for row in summary["tally"]:
        logger.info(f"{row['outcome']}: {row['count']} × {row['kind']}")
    for warning in summary["warnings"]:
        logger.warning(f"Warning: {warning}")
