"""Retraining, promotion, recovery from failures, and other platforms."""
