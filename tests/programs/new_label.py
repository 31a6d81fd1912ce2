"""The command line, with one more entry in the table of targets: new_label.py COMMAND_AS_JSON..."""

import json
import sys

from hvdtrain.targets import TARGETS, Target

TARGETS.append(Target("charges", "atoms' charges", "e", per_atom=True, aliases=("q",)))

from hvdtrain.cli import main  # noqa: E402

for command in sys.argv[1:]:
    assert main(json.loads(command)) == 0
