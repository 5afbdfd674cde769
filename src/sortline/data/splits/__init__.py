"""Train, validation and test splits that keep near-duplicates together."""
