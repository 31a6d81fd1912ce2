"""Show the errors of a saved model on labelled files."""

import argparse
import json
from pathlib import Path
from typing import Any

from hvdtrain.reporting.console import UNITS, table, thousandths

_GROUPS = {"files": "File", "config_types": "config_type", "elements": "Element"}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model.safetensors, or its run folder")
    parser.add_argument("--trust-code", action="store_true", help="import the factory that the model names")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("files", metavar="FILE", nargs="+", help="paths, globs or folders")
    parser.add_argument("--json", action="store_true", help="print one JSON object, in eV and Å")
    parser.add_argument("--predictions", metavar="OUT.xyz", type=Path, help="write the predictions, in input order")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a config key that bears on reading or running, such as data.units.energy=eV or device=cpu",
    )


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.deploy import evaluating
    from hvdtrain.distributed.failures import failing_together
    from hvdtrain.jobs import HorovodRanks, before_ranks_meet
    from hvdtrain.models.saving import SavedModel

    ranks = HorovodRanks()
    with failing_together():
        with before_ranks_meet():
            model = SavedModel.read(arguments.model, arguments.trust_code)
            config = evaluating.settings_for(model, arguments.files, arguments.set)
        scores = evaluating.evaluate(model, config, ranks, arguments.predictions)
    if ranks.is_writer:
        print(json.dumps(scores, indent=2) if arguments.json else _as_text(scores), flush=True)
    ranks.gather(None)
    return 0


def _as_text(scores: dict[str, Any]) -> str:
    quantities = [name for name in UNITS if scores["worst"][name]]
    fields = [f"{name}_{kind}" for name in quantities for kind in ("mae", "rmse")]

    def row(title: str, record: dict[str, Any]) -> list[Any]:
        return [title or "(none)", f"{record['frames']:,}", *(thousandths(record[field]) for field in fields)]

    rows = [["", "frames", *(field.replace("_", " ") for field in fields)]]
    rows += [["", "", *(UNITS[field.split("_")[0]] for field in fields)], row("All", scores)]
    for kind, title in _GROUPS.items():
        if len(scores[kind]) > 1:
            rows += [[f"By {title.lower()}", *[""] * (1 + len(fields))]]
            rows += [row(f"  {name or '(none)'}", record) for name, record in scores[kind].items()]
    parts = [table(rows)]
    for name in quantities:
        worst = [[item["frame"], thousandths(item["rmse"]) or "not finite"] for item in scores["worst"][name][:5]]
        parts.append(table([[f"Worst frames by {name}", UNITS[name]], *worst]))
    return "\n\n".join(parts)
