"""Synthetic images and videos, for trying Sortline without data."""
