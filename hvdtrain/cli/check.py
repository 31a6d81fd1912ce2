"""Validate a config, read its data and say what was understood."""

import argparse
import json

from hvdtrain.cli import train
from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with an entry for each split")
    parser.add_argument(
        "--ranks", type=int, action="append", metavar="N", help="show the balance on N ranks (default: 2, 4 and 8)"
    )


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.config.loading import load_config
    from hvdtrain.distributed.failures import failing_together
    from hvdtrain.jobs import before_ranks_meet, ranks_for
    from hvdtrain.reporting import data_check
    from hvdtrain.training.agreement import agreed_config
    from hvdtrain.training.new_run import plan_new_run

    rank_counts = arguments.ranks or [2, 4, 8]
    if not all(1 <= count <= 100_000 for count in rank_counts):
        raise InputError("--ranks must be from 1 to 100,000.")
    with failing_together():
        with before_ranks_meet():
            config = load_config(arguments.config, arguments.overrides)
        ranks = ranks_for(config, "cpu")
        config = agreed_config(config, ranks)
        plan = plan_new_run(config, ranks)  # a model to fine-tune brings its own cutoff and elements
        config, dataset = plan.config, plan.dataset
    if ranks.is_writer:
        report = data_check.check_report(dataset, config, rank_counts)
        data_check.log_report(report, dataset, config)
        if arguments.json:
            print(json.dumps(report, indent=2), flush=True)
    ranks.gather(None)  # no rank exits before the report is out
    return 0
