"""The exported detector: runtimes, tiling and post-processing. Nothing here imports torch."""
