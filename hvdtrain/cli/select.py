"""Pick the unlabelled frames that are most worth labelling."""

import argparse
from pathlib import Path

from hvdtrain.cli.evaluate import add_settings_argument
from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="one model or run folder, or a committee of them")
    parser.add_argument("--from", dest="pool", metavar="FILE", nargs="+", required=True, help="the frames to pick from")
    parser.add_argument("--count", metavar="N", type=int, required=True, help="how many to pick")
    parser.add_argument("--output", metavar="OUT.xyz", type=Path, required=True, help="a new file for the picks")
    parser.add_argument(
        "--labelled", metavar="FILE", nargs="+", default=[], help="frames that you have, which picks should be unlike"
    )
    parser.add_argument("--trust-code", action="store_true", help="import the factories that the models name")
    parser.add_argument("--head", metavar="NAME", help="which of the models' heads to use")
    add_settings_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.distributed.failures import failing_together
    from hvdtrain.evaluation import evaluate_files, selection
    from hvdtrain.jobs import before_ranks_meet, ranks_for
    from hvdtrain.models.fingerprint import fingerprint
    from hvdtrain.models.saving import SavedModel
    from hvdtrain.training.agreement import agreed_config

    with failing_together():
        with before_ranks_meet():
            if arguments.count < 1:
                raise InputError(f"--count must be at least 1, but is {arguments.count}.")
            models = [
                selection.Member.of(SavedModel.read(path, arguments.trust_code), path, arguments.head)
                for path in arguments.models
            ]
            config = evaluate_files.settings_for(models[0].model, arguments.pool, arguments.set, arguments.labelled)
        ranks = ranks_for(config, config.device)
        facts = {
            "the list of the models' fingerprints": [fingerprint(member.model) for member in models],
            "--head": arguments.head,
            "--count": arguments.count,
            "the use of --labelled": bool(arguments.labelled),
        }
        config = agreed_config(config, ranks, facts)
        selection.select(models, config, arguments.labelled, arguments.count, arguments.output, ranks)
        ranks.gather(None)  # every rank hears of it if the picks could not be written
    return 0
