"""The stages of dvc.yaml, and the settings and paths that they share."""
