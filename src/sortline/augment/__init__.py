"""Data augmentation: EED cutouts, backgrounds, copy-paste and image transforms."""
