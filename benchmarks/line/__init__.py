"""Counts, sizes, alarms and throughput on a belt."""
