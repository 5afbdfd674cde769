"""Label quality control (QC): lint, inter-annotator agreement and data drift."""
