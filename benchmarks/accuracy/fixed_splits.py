"""Test metrics of the exported model on fixed splits, with CPU time."""

from argparse import ArgumentParser, Namespace

from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.projects import create_corn_project, create_split_project, evaluate_seeds


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, settings=True)
    parser.add_argument("splits", nargs="+", help="`corn-lone` trains on corn's tiles with one kernel")
    parser.add_argument("--seeds", type=int, default=1)


def run_benchmark(args: Namespace) -> None:
    for split in args.splits:
        project = create_work_directory(args.work) / "-".join([split, *args.set])
        if split == "corn-lone":
            create_corn_project(
                project,
                args.data,
                lambda record: record.split != "train" or len(record.objects) == 1,
                args.set,
            )
        else:
            create_split_project(project, args.data, split, args.set)
        print_metrics(split=split, settings=args.set, **evaluate_seeds(project, args.seeds))
