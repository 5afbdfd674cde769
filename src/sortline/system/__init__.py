"""Processes, servers, threads, locks, memory and progress reporting."""
