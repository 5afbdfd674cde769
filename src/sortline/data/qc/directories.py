"""Label validation and inter-annotator agreement for directories outside a project."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sortline.data.loading.image_stats import ImageStats
from sortline.data.loading.loader import (
    LoadOptions,
    LoadResult,
    keep_unfinished_images,
    load_source,
    require_labels,
)
from sortline.data.qc.agreement_metrics import AgreementSummary
from sortline.data.qc.lint import lint_dataset
from sortline.data.writing import require_outside_source
from sortline.errors import SortlineError
from sortline.io.source import DataSource, is_image_file
from sortline.structures.issues import ValidationIssue


def validate_directory(
    path: Path, options: LoadOptions, keep_empty: bool = False, require_images: bool = False
) -> LoadResult:
    """Load and lint the labels in `path`.

    Args:
        path: Location of the images and labels.
        options: How to parse the labels.
        keep_empty: Whether to keep images that seem to show objects but have no labels.
        require_images: Whether to reject labels without images. Otherwise, labels that declare their
            image sizes are sufficient.

    Raises:
        SortlineError: If no labels are usable, or `require_images` is set and there are no images.
    """
    stats_by_hash: dict[str, ImageStats] = {}
    result = load_source(DataSource(path), options, stats_by_hash=stats_by_hash)
    require_labels(result)
    dataset, issues = result.dataset, result.findings
    if not any(record.sha256 for record in dataset):
        message = (
            f"{path} holds no photos, only the labels of {len(dataset)}. Put the photos in the folder too."
        )
        if require_images:
            raise SortlineError(message)
        issues = [ValidationIssue("note", "no photos", "", message), *issues]
    if keep_empty:
        dataset, issues = keep_unfinished_images(dataset, issues)
    dataset, lint_issues = lint_dataset(dataset, stats_by_hash)
    result = LoadResult(dataset, issues + lint_issues, result.formats)
    require_labels(result)
    return result


def compute_directory_agreement(
    paths: Sequence[Path], options: LoadOptions, directed: bool, degrees: float, output_directory: Path | None
) -> AgreementSummary:
    """Compute the inter-annotator agreement of two or more annotation sets.

    Args:
        paths: A directory, zip or label file for each set. A set without images uses those of another.
        options: How the labels are loaded.
        directed: Whether angles are directions in [0, 360) instead of axes in [0, 180).
        degrees: Largest angle difference that counts as agreement.
        output_directory: Receives the review queues, if given.
    """
    from sortline.data.qc.agreement import aggregate_agreements, compute_pairwise_agreements
    from sortline.data.qc.review_queue import write_review_queue

    named_results = _load_annotation_sets(paths, options)
    for path in paths:
        if output_directory:
            require_outside_source(output_directory, DataSource(path))
    datasets = [(name, result.dataset) for name, result in named_results]
    agreements = compute_pairwise_agreements(datasets, directed, degrees)
    for pair_number, agreement in enumerate(agreements, 1):
        if output_directory:
            write_review_queue(
                output_directory / f"pair-{pair_number}" if len(agreements) > 1 else output_directory,
                agreement,
            )
    summary = aggregate_agreements(agreements)
    summary["set_aside"] = [
        f"{name}: {issue}"
        for name, result in named_results
        for issue in result.findings
        if issue.action.endswith("set aside")
    ]
    return summary


def _load_annotation_sets(paths: Sequence[Path], options: LoadOptions) -> list[tuple[str, LoadResult]]:
    """Load (name, result) for each path. A single path must be an export with two annotators per task."""
    too_few_error = SortlineError(
        f"Agreement needs two or more labellings of the same photos, got {paths[0] if paths else 'none'}."
    )
    if not paths:
        raise too_few_error
    sources = list(map(DataSource, paths))
    reference_source = max(
        sources, key=lambda source: sum(is_image_file(entry.path) for entry in source.list_entries())
    )
    reference = load_source(reference_source, options)
    # Images that one annotator left empty must count as disagreements.
    reference.dataset, reference.findings = keep_unfinished_images(reference.dataset, reference.findings)
    named_results = []
    for path, source in zip(paths, sources, strict=True):
        result = (
            reference
            if source is reference_source
            else load_source(source, options, reference_dataset=reference.dataset)
        )
        require_labels(result, path)
        named_results.append((str(path), result))
    if len(paths) == 1:
        if not any(issue.kind == "several annotations" for issue in reference.findings):
            raise too_few_error
        second = load_source(
            reference_source, replace(options, annotator_index=1), reference_dataset=reference.dataset
        )
        named_results.append((f"the second annotations in {paths[0]}", second))
    return named_results
