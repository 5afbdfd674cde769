"""The records that all packages share: datasets, detections, plans and regions."""
