"""Feature extractors, and their channel pruning."""
