"""Show a model's elements, heads and size, and where it came from."""

import argparse
import json

from hvdtrain.runtime.text import visible


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model, its run folder, or a file that `import` reads")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.models.importers import read_model
    from hvdtrain.reporting.model_info import info_as_text, model_info

    info = model_info(read_model(arguments.model, trust_code=True))  # a factory is named, and never imported
    print(json.dumps(info, indent=2) if arguments.json else visible(info_as_text(info)))
    return 0
