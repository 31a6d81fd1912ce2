"""Runs each case in FOLDER/cases.json, from a working directory for each rank: unequal_hosts.py FOLDER.

A case is a folder with `0/` and `1/`, which stand for two hosts. Each rank leaves what became of it in `outcome`.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import ase.io

import hvdtrain
from hvdtrain import cli
from hvdtrain.data.store import host_copies
from hvdtrain.distributed.failures import failing_together
from hvdtrain.distributed.horovod_ranks import join_ranks


def command(*words):
    """What the command line does, short of ending the process."""
    with mock.patch.object(cli, "is_one_of_several", lambda: False), mock.patch.object(cli, "show") as show:
        if cli.main(words) == 2:
            raise hvdtrain.InputError(show.call_args.args[0])


def other_version():
    with mock.patch.object(hvdtrain, "__version__", f"9.{rank}"):
        hvdtrain.train("c.yaml")


def calculate():
    with failing_together():
        hvdtrain.Calculator("start.safetensors", "cpu", distributed=True).get_forces(ase.io.read("one.xyz"))


class Parallel(hvdtrain.HorovodMixin, hvdtrain.Trainer):
    pass


ACTIONS = {
    "train": lambda: command("c.yaml"),
    "check": lambda: command("check", "c.yaml"),
    "mixin": lambda: Parallel("c.yaml").train(),
    "version": other_version,
    "calculate": calculate,
}

rank = join_ranks("cpu").rank
folder = Path(sys.argv[1])
for name, action in json.loads((folder / "cases.json").read_text()).items():
    os.chdir(folder / name / str(rank))
    outcome = {"refusal": None}
    with mock.patch.object(host_copies, "hash_block", wraps=host_copies.hash_block) as hash_block:
        try:
            ACTIONS[action]() if isinstance(action, str) else command(*action)
        except hvdtrain.InputError as error:
            outcome["refusal"] = str(error)
    Path("outcome").write_text(json.dumps(outcome | {"hashed": hash_block.call_count}))
