"""Frame selection for annotation, and pseudo-labeling with or without a trained model."""
