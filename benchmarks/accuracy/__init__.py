"""Detection, anomaly and label quality on real and generated datasets."""
