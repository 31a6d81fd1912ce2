"""A stand-in for ssh between the hosts of hosts.py: ssh.py FOLDER [OPTION VALUE]... HOST [OPTION VALUE]... COMMAND

As with the real one, ending it does not end the command, and it hears nothing of a host that is killed.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def without_options(words):
    while words[0].startswith("-"):
        words = words[2:]
    return words


def main(folder, *words):
    host, *rest = without_options(words)
    entrance = json.loads(Path(folder, "entrances.json").read_text())[host]
    session = Path(tempfile.mkdtemp(prefix="session-", dir=folder))
    script = 'sh -c "$1"; echo $? > "$0/ending"; mv "$0/ending" "$0/status"'
    command = [*entrance, "setsid", "--fork", "sh", "-c", script, session, " ".join(without_options(rest))]
    with (session / "output").open("wb") as output:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=True)
    with (session / "output").open("rb") as output:
        while True:
            has_ended = (session / "status").exists()
            sys.stderr.buffer.write(output.read())
            sys.stderr.flush()
            if has_ended:
                return int((session / "status").read_text())
            time.sleep(0.1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
