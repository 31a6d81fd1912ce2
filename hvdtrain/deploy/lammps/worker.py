"""The process that runs the models for one rank of LAMMPS. The plugin starts it, with its socket as descriptor 3."""

import logging
import os
import select
import signal
import socket
import sys
import threading
import traceback

from hvdtrain.deploy.lammps.plugin import source_digest
from hvdtrain.runtime.errors import ExplainedError, InputError, show
from hvdtrain.runtime.imports import paused_collector

_SOCKET = 3


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for LAMMPS
    threading.Thread(target=_end_with_lammps, daemon=True).start()
    if sys.argv[1] != source_digest():
        show("The plugin was built by another version of hvdtrain. Load the one of `hvdtrain lammps --plugin`.")
        sys.exit(InputError.exit_status)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's arrays, which helps large systems
    with paused_collector():
        from hvdtrain.deploy.lammps.channel import Channel
        from hvdtrain.deploy.lammps.pair_style import PairStyle, ToLammps

    channel = Channel(socket.socket(fileno=_SOCKET))
    logging.getLogger("hvdtrain").addHandler(ToLammps(channel))
    pair_style = PairStyle(channel)
    commands = {"load": pair_style.load, "prepare": pair_style.prepare, "step": pair_style.step}
    while True:
        try:
            results = commands[channel.receive_text()]()
            channel.send("done", *results)
        except (EOFError, ConnectionError):
            os._exit(0)
        except ExplainedError as error:
            channel.send("error on all ranks" if error.known_to_all_ranks else "error", str(error))
        except Exception as error:
            traceback.print_exc()
            channel.send("error", f"The model failed with {type(error).__name__}: {error}")


def _end_with_lammps() -> None:
    """End this process when the socket closes, even in the middle of a long step."""
    poller = select.poll()
    poller.register(_SOCKET, select.POLLHUP)
    poller.poll()
    os._exit(0)


if __name__ == "__main__":
    main()
