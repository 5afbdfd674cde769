"""Project-level operations: initialization, stage execution, scheduled retraining and upgrades."""
