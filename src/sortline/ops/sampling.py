"""Deterministic subsampling of a sequence."""

import math
from collections.abc import Sequence


def sample_evenly[Item](items: Sequence[Item], max_count: int) -> Sequence[Item]:
    """Return at most `max_count` of the non-empty `items`, at a constant stride from index 0."""
    return items[:: math.ceil(len(items) / max_count)]
