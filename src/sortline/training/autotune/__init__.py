"""Automatic selection of the input scale, networks, augmentation and anchors on validation data."""
