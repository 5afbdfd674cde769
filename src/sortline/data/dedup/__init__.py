"""Near-duplicate detection: which images must stay in one split."""
