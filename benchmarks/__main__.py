"""Command line: `python -m benchmarks GROUP NAME [options]`, from the repository root.

Each module of a group is one benchmark, and defines `add_arguments(parser)` and `run_benchmark(args)`. A benchmark
that sets the parser default `extra_args` receives the unrecognized arguments there.
"""

import argparse
import ast
import importlib
import sys
from pathlib import Path

import benchmarks
from sortline.system.logs import configure_logging

GROUPS = ("accuracy", "speed", "line", "reliability")


def add_subparser(subparsers: argparse._SubParsersAction, name: str, path: Path) -> argparse.ArgumentParser:
    """Add the subcommand `name`, with the docstring of the module at `path` as help. Does not import it."""
    docstring = ast.get_docstring(ast.parse(path.read_bytes())) or ""
    return subparsers.add_parser(
        name, help=docstring.partition("\n")[0].replace("%", "%%"), description=docstring
    )


def create_parser(argv: list[str]) -> argparse.ArgumentParser:
    """Create a parser that lists every benchmark, but imports only the one that `argv` selects."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=benchmarks.__doc__)
    group_parsers = parser.add_subparsers(metavar="GROUP", required=True)
    for group in GROUPS:
        directory = Path(__file__).with_name(group)
        group_parser = add_subparser(group_parsers, group, directory / "__init__.py")
        benchmark_parsers = group_parser.add_subparsers(metavar="NAME", required=True)
        for path in sorted(directory.glob("[a-z]*.py")):
            name = path.stem.replace("_", "-")
            benchmark_parser = add_subparser(benchmark_parsers, name, path)
            if argv[:2] == [group, name]:
                module = importlib.import_module(f"benchmarks.{group}.{path.stem}")
                module.add_arguments(benchmark_parser)
                benchmark_parser.set_defaults(run_benchmark=module.run_benchmark)
    return parser


def main() -> None:
    configure_logging()
    parser = create_parser(sys.argv[1:])
    args, extra_args = parser.parse_known_args()
    if extra_args and "extra_args" not in args:
        parser.error(f"unrecognized arguments: {' '.join(extra_args)}")
    args.extra_args = extra_args
    args.run_benchmark(args)


if __name__ == "__main__":
    main()
