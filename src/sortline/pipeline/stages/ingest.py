"""Load the images and labels that `scan` listed, in any supported format, into one Parquet table."""

import logging

from sortline.data.loading.loader import LoadOptions, load_source, require_labels
from sortline.data.loading.stats_cache import open_stats_cache
from sortline.data.parquet import write_dataset
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace, write_issues

logger = logging.getLogger(__name__)


def run(workspace: Workspace) -> None:
    params = workspace.params
    source = workspace.source
    with open_stats_cache(workspace.state_directory) as stats_by_hash:
        cached_count = len(stats_by_hash)
        load_result = load_source(
            source,
            LoadOptions.from_ingest_params(params.ingest),
            read_json(workspace / paths.SOURCE_LIST),
            stats_by_hash,
        )
    require_labels(load_result)
    write_dataset(workspace / paths.INGESTED_DATASET, load_result.dataset)
    write_issues(workspace / paths.INGEST_ISSUES, load_result.findings)
    formats = ", ".join(f"{count} {name}" for name, count in load_result.formats.items())
    logger.info(
        f"Read {len(load_result.dataset)} photos, {len(stats_by_hash) - cached_count} of them new. Labels: {formats}."
    )
