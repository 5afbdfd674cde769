"""Detection models. `factory.create_model` builds each from a `ModelSpec`."""

import os

from platformdirs import user_cache_dir

# Importing Ultralytics writes a settings file, which must not overwrite that of the user's own installation.
if "YOLO_CONFIG_DIR" not in os.environ:
    os.environ["YOLO_CONFIG_DIR"] = user_cache_dir("sortline", appauthor=False, ensure_exists=True)
os.environ.setdefault("YOLO_VERBOSE", "false")
# Importing Ultralytics also sets OMP_NUM_THREADS=1, so read the variable first.
IS_THREAD_COUNT_USER_SET = bool(os.environ.get("OMP_NUM_THREADS"))
