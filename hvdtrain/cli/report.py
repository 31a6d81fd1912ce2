"""Write a run's report.html."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN_DIR", type=Path, help="a run folder; the run may still be going")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.reporting.report import write_report

    print(write_report(arguments.folder))
    return 0
