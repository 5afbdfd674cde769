"""Time and memory of training, inference and the commands."""
