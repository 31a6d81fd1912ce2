"""Put runs side by side: the settings that differ, the errors and the time."""

import argparse
import json
from pathlib import Path

from hvdtrain.runtime.text import visible


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="RUN_DIR", nargs="+", type=Path, help="run folders; they may still be going")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in eV, Å and seconds")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.reporting.comparison import compare, comparison_as_text

    comparison = compare(arguments.folders)
    print(json.dumps(comparison, indent=2) if arguments.json else visible(comparison_as_text(comparison)))
    return 0
