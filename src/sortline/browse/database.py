"""Lifecycle of the MongoDB server that FiftyOne needs."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sortline.errors import SortlineError
from sortline.system.servers import LOOPBACK_HOST, find_free_port, run_server

DATABASE_URI_ENV_VAR = "FIFTYONE_DATABASE_URI"
DATABASE_ADMIN_ENV_VAR = "FIFTYONE_DATABASE_ADMIN"


def find_mongod() -> str | None:
    """Find `mongod` in FiftyOne's package, where `make browse` installs it, or on PATH."""
    package = importlib.util.find_spec("fiftyone")
    locations = (package and package.submodule_search_locations) or ()
    directories = [Path(location, "db", "bin") for location in locations]
    directories += [Path(sys.prefix, "mongodb", "bin"), Path(sysconfig.get_path("scripts"))]
    return shutil.which("mongod", path=os.pathsep.join([*map(str, directories), os.environ.get("PATH", "")]))


@contextmanager
def run_database(data_directory: Path) -> Iterator[None]:
    """Use the server in `FIFTYONE_DATABASE_URI`, or run one on loopback with files in `data_directory`."""
    if os.environ.get(DATABASE_URI_ENV_VAR):
        # As an admin, FiftyOne would migrate the database to its own version and lock out its other users.
        os.environ[DATABASE_ADMIN_ENV_VAR] = "false"
        yield
        return
    mongod = find_mongod()
    if not mongod:
        raise SortlineError(
            "FiftyOne needs MongoDB: put `mongod` on PATH (conda-forge's package is `mongodb`), "
            f"or set {DATABASE_URI_ENV_VAR} to a server."
        )
    port = find_free_port()
    command = [mongod, "--dbpath", str(data_directory), "--bind_ip", LOOPBACK_HOST, "--port", str(port)]
    command += ["--nounixsocket"] if os.name == "posix" else []
    with run_server("MongoDB", command, port, data_directory / "mongod.log"):
        os.environ[DATABASE_URI_ENV_VAR] = f"mongodb://{LOOPBACK_HOST}:{port}"
        try:
            yield
        finally:
            del os.environ[DATABASE_URI_ENV_VAR]
