"""One module per stage of dvc.yaml. Each `run` reads its inputs, calls lower-level packages, and writes its outputs."""
