"""Detector evaluation: metrics, confidence intervals, error analysis and threshold selection."""
