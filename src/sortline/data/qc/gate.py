"""The QC gate: decide whether label quality is sufficient for training."""

from collections.abc import Sequence

from sortline.data.qc.agreement_metrics import AgreementSummary
from sortline.data.settings import QcParams
from sortline.structures.issues import ValidationIssue


def format_qc_headline(failure_reasons: Sequence[str], warnings: Sequence[str]) -> str:
    if failure_reasons:
        return "The labels need work before training"
    return (
        "Training can go on, but check these labels"
        if warnings
        else "The labels are sound enough to train on"
    )


def find_qc_failures(
    usable_count: int, issues: Sequence[ValidationIssue], agreement: AgreementSummary | None, params: QcParams
) -> list[str]:
    """Return one message per failed check. `agreement` covers only the images not yet reconciled."""
    reasons = []
    exclusions = [issue for issue in issues if issue.action in ("photo set aside", "file set aside")]
    lost_paths = {issue.image_path for issue in issues if issue.action == "photo set aside"}
    # An apparently unlabeled image may have its labels in an unreadable file or under another name.
    orphan_labels = [issue for issue in issues if issue.kind == "no such photo"]
    unlabeled_paths = [issue.image_path for issue in issues if issue.kind == "unlabelled"]
    has_unreadable_file = any(issue.action == "file set aside" for issue in exclusions)
    lost_paths.update(unlabeled_paths if has_unreadable_file else unlabeled_paths[: len(orphan_labels)])
    if not usable_count or len(lost_paths) > params.max_set_aside * (usable_count + len(lost_paths)):
        first_issue = next(iter([*exclusions, *orphan_labels]), "every photo is left out.")
        reasons.append(
            f"{len(lost_paths)} of {usable_count + len(lost_paths)} photos cannot be used, "
            f"more than qc.max_set_aside allows, starting with {first_issue}"
        )
    if not agreement:
        return reasons
    limits = (
        (
            agreement["found_by_both"],
            "min_found_by_both",
            1,
            "Both labellers found only {:.0%} of the objects",
        ),
        (agreement["kappa"], "min_kappa", 1, "The labellers' kappa on classes is {:.2f}"),
        (agreement["angle_mean"], "max_angle_mean", -1, "The labellers' angles differ by {:.1f}° on average"),
    )
    for value, setting, sign, template in limits:
        limit = getattr(params, setting)
        if value is not None and sign * value < sign * limit:
            reasons.append(
                f"{template.format(value)}, and qc.{setting} is {limit:g}. Reconcile the objects in the review queue "
                f"with `sortline browse`, or put the agreed labels in {params.corrections}."
            )
    return reasons
