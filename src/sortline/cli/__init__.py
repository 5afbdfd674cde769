"""The command-line interface. Commands import their implementation lazily, so that `--help` is fast."""

import errno
import sys
from typing import Annotated

import typer

from sortline.cli import detect, labels, line, models, project, registry
from sortline.errors import SortlineError, TransientError
from sortline.system.logs import configure_logging
from sortline.system.memory import configure_garbage_collector

app = typer.Typer(
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (project.app, labels.app, detect.app, line.app, models.app):
    app.add_typer(group)
app.add_typer(registry.app, name="registry")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"sortline {version('sortline')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit."),
    ] = False,
) -> None:
    """From a folder of labelled photos to a detector for a sorting line."""


def main() -> None:
    configure_garbage_collector()
    configure_logging()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except SortlineError as error:
        _exit_with_error(error)
    except ModuleNotFoundError as error:
        _exit_with_error(
            SortlineError(
                f"This needs the package '{error.name}', which is not installed. An edge install runs only "
                "`predict` and `watch`, with a model's file or `champion`. For the rest, install the whole "
                "of Sortline: run `pip install .` in its checkout."
            )
        )
    except MemoryError:
        _exit_with_error(TransientError("the machine is out of memory. Close other programs and run again."))
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        if error.errno == errno.ENOSPC:
            _exit_with_error(TransientError(f"{path_prefix}the disk is full. Free some space and run again."))
        _exit_with_error(
            TransientError(f"{path_prefix}{error.strerror or error}. Check the path and its permissions.")
        )


def _exit_with_error(error: SortlineError) -> None:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)
