"""The Prefect server, crash recovery, webhook notifications, and the trials of `sortline compare`."""
