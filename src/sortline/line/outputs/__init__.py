"""The consumers of a line's events."""
