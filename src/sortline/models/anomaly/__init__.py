"""The networks of the anomaly score."""
