"""The MLflow model registry: runs, versions, the promotion gate, and deployment of the champion."""
