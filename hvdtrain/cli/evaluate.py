"""Show the errors of a saved model on labelled files."""

import argparse
import json
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that choose one saved model and its head."""
    parser.add_argument("model", metavar="MODEL", help="a model.safetensors, or its run folder")
    parser.add_argument("--trust-code", action="store_true", help="import the factory that the model names")
    parser.add_argument("--head", metavar="NAME", help="which of the model's heads to use")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("files", metavar="FILE", nargs="+", help="paths, globs or folders")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in eV and Å")
    parser.add_argument("--predictions", metavar="OUT.xyz", type=Path, help="write the predictions, in input order")
    add_settings_argument(parser)


def add_settings_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--set`, through which a command without a config file takes config keys."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a config key that bears on reading or running, such as data.units.energy=eV or dtype=float64",
    )


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.distributed.failures import failing_together
    from hvdtrain.evaluation import evaluate_files
    from hvdtrain.jobs import before_ranks_meet, ranks_for
    from hvdtrain.models.fingerprint import fingerprint
    from hvdtrain.models.saving import SavedModel
    from hvdtrain.reporting.errors_text import errors_as_text
    from hvdtrain.training.agreement import agreed_config

    with failing_together():
        with before_ranks_meet():
            model = SavedModel.read(arguments.model, arguments.trust_code)
            config = evaluate_files.settings_for(model, arguments.files, arguments.set)
        ranks = ranks_for(config, config.device)
        facts = {
            "the model's fingerprint": fingerprint(model),
            "--head": arguments.head,
            "the use of --predictions": arguments.predictions is not None,
        }
        config = agreed_config(config, ranks, facts)
        reading = config.data.model_dump(include={"keys", "units", "per_file"}, exclude_defaults=True)
        if reading:
            log.info("Reading with %s. Keys and heads are the model's unless --set changes them.", reading)
        scores = evaluate_files.evaluate(model, config, ranks, arguments.predictions, arguments.head)
    if ranks.is_writer:
        text = json.dumps(scores, indent=2) if arguments.json else errors_as_text(scores)
        print(text.encode(errors="backslashreplace").decode(), flush=True)  # a file's name need not be UTF-8
    ranks.gather(None)  # no rank exits before the errors are out
    return 0
