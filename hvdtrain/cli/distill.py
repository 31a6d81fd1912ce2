"""Train a small, fast model on the predictions of a large one."""

import argparse
import math

from hvdtrain.cli import train
from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("teacher", metavar="TEACHER", help="a model.safetensors, or its run folder")
    train.add_arguments(parser)
    parser.add_argument("--frames", metavar="N", type=int, default=1000, help="new frames to make (default: 1000)")
    parser.add_argument("--temperature", metavar="K", type=float, default=1000, help="their highest (default: 1000)")
    parser.add_argument("--head", metavar="NAME", help="which of the teacher's heads to use")
    parser.add_argument("--trust-code", action="store_true", help="import the factory that the teacher names")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.config.loading import load_config
    from hvdtrain.distillation.job import Distillation, Lesson
    from hvdtrain.distributed.failures import failing_together
    from hvdtrain.jobs import before_ranks_meet, ranks_for
    from hvdtrain.models.fingerprint import fingerprint
    from hvdtrain.models.saving import SavedModel
    from hvdtrain.training.agreement import agreed_config

    lesson = Lesson(arguments.teacher, arguments.head, arguments.trust_code, arguments.frames, arguments.temperature)
    with failing_together():
        with before_ranks_meet():
            if lesson.frames < 0:
                raise InputError(f"--frames must be 0 or more, but is {lesson.frames}.")
            if not 0 < lesson.temperature < math.inf:
                raise InputError(f"--temperature must be above 0 K, but is {lesson.temperature:g}.")
            teacher = SavedModel.read(lesson.teacher, lesson.trust_code)
            config = load_config(arguments.config, arguments.overrides)
        ranks = ranks_for(config, config.device)
        facts = {
            "the teacher's fingerprint": fingerprint(teacher),
            "--head": lesson.head,
            "--frames": lesson.frames,
            "--temperature": lesson.temperature,
        }
        Distillation(teacher, lesson, agreed_config(config, ranks, facts), ranks).run()
    return 0
