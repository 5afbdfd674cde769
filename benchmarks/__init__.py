"""Sortline's benchmarks. docs/benchmarks.md has their results."""
