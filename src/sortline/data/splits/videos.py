"""Temporal splitting of one long frame sequence, and grouping of its test frames."""

from collections.abc import Mapping, Sequence

import numpy as np

from sortline.data.dedup.groups import LinkGraph
from sortline.data.splits.stratification import MIN_TEST_GROUP_COUNT

# Distances are in frame lengths. Frames one length apart have no object in common.
NO_OVERLAP_DISTANCE = 1.0
MIN_GAP_DISTANCE = 0.05
# A shorter video is too short for two full gaps, and uses gaps of this fraction of its length.
MIN_LONG_VIDEO_LENGTH, SHORT_VIDEO_GAP_FRACTION = 5, 1 / 8
# The test segment may grow to this fraction of a video, if that gives it enough groups.
MAX_TEST_FRACTION = 0.36


def split_video(
    graph: LinkGraph, frames: Sequence[int], split_fractions: Mapping[str, float]
) -> dict[int, str]:
    """Split `frames`, sorted by name, into consecutive test, validation and train segments.

    Return the split by frame index, without the frames in the two gaps. The result is empty if the belt
    hardly moved.
    """
    positions = graph.compute_positions(frames)
    length = positions.max()
    gap = NO_OVERLAP_DISTANCE if length >= MIN_LONG_VIDEO_LENGTH else SHORT_VIDEO_GAP_FRACTION * length
    if gap < MIN_GAP_DISTANCE:
        return {}
    usable_length = length - 2 * gap
    min_test_length = (MIN_TEST_GROUP_COUNT - 1) * NO_OVERLAP_DISTANCE
    test_length = split_fractions["test"] * usable_length
    if test_length < min_test_length <= MAX_TEST_FRACTION * length:
        test_length = min_test_length
    # Each segment ends at a frame position, so that the gap is measured from an actual frame.
    test_end = positions[positions >= test_length].min()
    val_start = positions[positions >= test_end + gap].min(initial=length)
    val_end = positions[positions <= val_start + split_fractions["val"] * usable_length].max()
    segments = {"test": (0, test_end), "val": (val_start, val_end), "train": (val_end + gap, length)}
    splits = {
        frame: split
        for split, (start, end) in segments.items()
        for frame, position in zip(frames, positions, strict=True)
        if start <= position <= end
    }
    return splits if len(set(splits.values())) == len(segments) else {}


def compute_segment_groups(graph: LinkGraph, test_indices: Sequence[int]) -> np.ndarray:
    """Return each node's group ID. If `test_indices` has too few groups, make one per frame length.

    Only adjacent segments have objects in common, as the blocks of a block bootstrap may.
    """
    group_ids = graph.label_components()
    groups = graph.group_by_component(test_indices)
    if len(groups) < MIN_TEST_GROUP_COUNT:
        for group in groups:
            segments = (graph.compute_positions(group) / NO_OVERLAP_DISTANCE + 1e-3).astype(int)
            group_ids[group] = np.where(segments, group_ids.max() + segments, group_ids[group])
    return group_ids
