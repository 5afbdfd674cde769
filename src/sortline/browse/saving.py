"""Persistence of the user's changes in the App to the project's files."""

import logging
import threading
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath
from typing import Any

from bson import ObjectId

from sortline.browse import fields, tagging
from sortline.browse.contents import load_project_contents
from sortline.browse.documents import (
    GROUND_TRUTH_FIELD,
    IGNORED_FIELD,
    Document,
    compute_content_digest,
    parse_detection_documents,
)
from sortline.data.qc import edits
from sortline.data.qc.edit_sources import APPROVED_PATH_PREFIX, read_edit_files
from sortline.data.qc.tags import RELABEL_TAG, Tag, format_incomplete_row_error, read_tag_file
from sortline.errors import SortlineError
from sortline.io.files import write_bytes
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import ImageRecord

logger = logging.getLogger(__name__)

SAVED_UNTIL_KEY = "saved_until"
LAST_MODIFIED_FIELD = "last_modified_at"
MIN_TIMESTAMP = datetime(2000, 1, 1)
# An edit is timestamped before it is committed, so a later one from another tab may be committed first.
LOOKBACK_WINDOW = timedelta(minutes=1)


class EditSaver:
    """Saves each modified sample that differs from its last saved state.

    It never writes to a sample, because the App rejects an edit to a sample that was modified concurrently.
    """

    def __init__(self, dataset: Any, workspace: Workspace) -> None:
        self._dataset = dataset
        self._workspace = workspace
        self._edits_directory = workspace.source.approved_source.directory
        self._lock = threading.Lock()
        self._saved_labels: dict[str, tuple[str, str]] = {}  # (content digest, split) by sample ID
        self._saved_tags: dict[str, set[Tag]] = {}
        self._saved_times: dict[str, datetime] = {}
        self._start_time = self._saved_until = MIN_TIMESTAMP
        self._last_error = ""

    def recover_unsaved_edits(self) -> None:
        """Save the labels that were edited while `browse` was not running, or that it could not write."""
        self._dataset.reload()
        if SAVED_UNTIL_KEY in self._dataset.info:
            since = datetime.fromisoformat(self._dataset.info[SAVED_UNTIL_KEY])
            for sample in self._query_samples({LAST_MODIFIED_FIELD: {"$gt": since}}):
                self._save_labels(sample)

    def start_tracking(self) -> None:
        """Load the project's tags into the dataset, and treat every later modification as a user edit."""
        path = self._workspace / paths.TAGS
        tag_file = read_tag_file(path)
        for line_number in tag_file.incomplete_rows:
            logger.warning(format_incomplete_row_error(path, line_number))
        self._saved_tags = tagging.sync_tags_to_dataset(self._dataset, tag_file.tags)
        hashes = tagging.get_relabel_hashes(tag for tags in self._saved_tags.values() for tag in tags)
        self._export_for_relabeling(hashes, include_corrected=False)
        self._start_time = self._dataset.max(LAST_MODIFIED_FIELD) or MIN_TIMESTAMP
        self._mark_saved(self._start_time)

    def save_changes(self) -> str:
        """Save modified samples. Return the first error message, or ""; the next call retries failures."""
        with self._lock:
            since = max(self._start_time, self._saved_until - LOOKBACK_WINDOW)
            recent = self._dataset.match({LAST_MODIFIED_FIELD: {"$gt": since}})
            modified_times = dict(zip(*recent.values(["id", LAST_MODIFIED_FIELD]), strict=True))
            changed_ids = [
                ObjectId(sample_id)
                for sample_id, modified_time in modified_times.items()
                if self._saved_times.get(sample_id) != modified_time
            ]
            samples = self._query_samples({"_id": {"$in": changed_ids}}) if changed_ids else []
            error_messages = []
            for sample in samples:
                for save_step in (self._save_labels, self._save_tags):
                    try:
                        save_step(sample)
                    except (SortlineError, OSError) as error:
                        error_messages.append(f"A change to {sample['image']} is not saved yet: {error}")
            error_message = next(iter(error_messages), "")
            if error_message != self._last_error:
                logger.log(
                    logging.WARNING if error_message else logging.INFO,
                    error_message or "All changes are saved now.",
                )
                self._last_error = error_message
            if changed_ids and not error_message:
                self._saved_times = modified_times
                self._mark_saved(max(modified_times.values()))
            return error_message

    def _query_samples(self, query: Document) -> list[Document]:
        # Samples that the user added manually have no metadata field, and are not part of the project.
        project_filter = {fields.METADATA_FIELD: {"$ne": None}, "split": {"$ne": fields.SYNTHETIC_SPLIT}}
        return fields.load_sample_documents(self._dataset.match(query | project_filter))

    def _mark_saved(self, timestamp: datetime) -> None:
        self._saved_until = timestamp
        self._dataset.info = self._dataset.info | {SAVED_UNTIL_KEY: timestamp.isoformat()}

    def _save_labels(self, sample: Document) -> None:
        labels, ignored = (
            fields.get_label_documents(sample, GROUND_TRUTH_FIELD),
            fields.get_label_documents(sample, IGNORED_FIELD),
        )
        metadata = sample[fields.METADATA_FIELD]
        sample_id = str(sample["_id"])
        current = (compute_content_digest(labels, ignored), sample["split"])
        if current == self._saved_labels.get(sample_id, (metadata["labels"], metadata["split"])):
            return
        width, height = sample["metadata"]["width"], sample["metadata"]["height"]
        detections, classes = parse_detection_documents(labels, ignored, metadata["outlines"], width, height)
        record = ImageRecord(sample["image"], sample["sha256"], width, height, detections)
        edit = edits.LabelEdit(record, classes, edits.STATE_SOURCE, metadata["replaces"])
        if sample["split"] == fields.SUGGESTED_SPLIT:
            edit = replace(edit, state=edits.STATE_SUGGESTED)
        elif metadata["queue"] or record.path.startswith(APPROVED_PATH_PREFIX):
            edit = replace(
                edit, record=self._store_approved_frame(record, metadata["queue"]), state=edits.STATE_APPROVED
            )
        edits.write_edit(self._edits_directory, edit)
        self._saved_labels[sample_id] = current

    def _store_approved_frame(self, record: ImageRecord, queue_directory: str) -> ImageRecord:
        """Copy the frame from `queue_directory` to the edits, and return it with its requested split."""
        stored_edits = edits.parse_edits(read_edit_files(self._edits_directory), self._edits_directory)
        approved = {
            sha256: edit.record for sha256, edit in stored_edits.items() if edit.state == edits.STATE_APPROVED
        }
        if record.sha256 in approved:
            return replace(approved[record.sha256], objects=record.objects)
        name = edits.build_edit_file_stem(record) + PurePosixPath(record.path).suffix
        if queue_directory:
            write_bytes(
                self._edits_directory / name,
                DataSource(Path(queue_directory)).read_bytes(record.path, record.sha256),
            )
        split_params = self._workspace.params.split
        split = edits.choose_next_split(approved.values(), split_params.val, split_params.test)
        return replace(record, path=APPROVED_PATH_PREFIX + name, split=split)

    def _save_tags(self, sample: Document) -> None:
        sample_id = str(sample["_id"])
        previous_tags, current_tags = self._saved_tags.get(sample_id, set()), tagging.get_sample_tags(sample)
        if current_tags != previous_tags:
            tagging.save_tag_changes(self._workspace / paths.TAGS, previous_tags, current_tags)
            self._export_for_relabeling(
                tagging.get_relabel_hashes(current_tags - previous_tags), include_corrected=True
            )
            self._saved_tags[sample_id] = current_tags

    def _export_for_relabeling(self, hashes: set[str], include_corrected: bool) -> None:
        if not hashes:
            return
        contents = load_project_contents(self._workspace)
        if not include_corrected:
            hashes -= {
                record.sha256 for record in contents.dataset if record.path in contents.corrected_paths
            }
        tagging.export_for_relabeling(contents, hashes, self._workspace / paths.LABELING_QUEUE / RELABEL_TAG)
