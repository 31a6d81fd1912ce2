"""Write a run's report.html, with trials of whether the model is fit for MD."""

import argparse
from pathlib import Path

from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN_DIR", type=Path, help="a run folder; the run may still be going")
    parser.add_argument(
        "--md-steps", type=int, default=500, metavar="N", help="of each trial (default: 500; 0 for none)"
    )
    parser.add_argument(
        "--temperature", type=float, default=2000, metavar="K", help="of the MD's first velocities (default: 2000)"
    )
    parser.add_argument("--device", default="cpu", help="cpu, which disturbs no running job, or auto, cuda or cuda:N")
    parser.add_argument("--trust-code", action="store_true", help="import the factory that the model names")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.deploy.probes import probe
    from hvdtrain.evaluation.md_faults import Probes
    from hvdtrain.reporting.console import start_logging
    from hvdtrain.reporting.report import write_report
    from hvdtrain.training.folder.files import RunFolder

    if not (0 <= arguments.md_steps <= 1_000_000 and 0 <= arguments.temperature <= 1e6):
        raise InputError("--md-steps and --temperature must each be from 0 to 1,000,000.")
    start_logging(keep_stdout_clear=True)  # scripts read the report's path there
    folder = RunFolder(arguments.folder)
    folder.require_status()
    probes: Probes | str
    try:
        probes = probe(
            folder.path,
            folder.read_coverage(),
            steps=arguments.md_steps,
            temperature=arguments.temperature,
            device=arguments.device,
            trust_code=arguments.trust_code,
        )
    except InputError as error:  # the rest of the report needs no model
        probes = str(error)
    print(write_report(folder, probes))
    return 0
