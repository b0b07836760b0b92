"""The processes of a worker with several ranks.

The command that a user starts is the first rank of its node, and starts the node's others as its children.
"""

import argparse
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from tandem.config.errors import SETUP_EXIT_CODE, SetupError
from tandem.config.sharding import Sharding
from tandem.parallel.crew import Crew
from tandem.parallel.messages import Address, End

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
PR_SET_PDEATHSIG = 1


def add_node_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a worker on several nodes, each of which runs this command").add_argument
    add("--nodes", type=int, default=1, metavar="N", help="Nodes that share the ranks evenly. Default: 1.")
    add("--node", type=int, default=0, metavar="I", help="This one's number. Routers talk to node 0.")
    add("--leader", metavar="HOST:PORT", help="Node 0, and the port on which it waits for the others.")
    add("--rank", type=int, help=argparse.SUPPRESS)


class RankProcess:
    """This process among the worker's. Raises `SetupError`."""

    def __init__(self, args: argparse.Namespace, sharding: Sharding, own_address: str) -> None:
        nodes, ranks = args.nodes, sharding.ranks
        if nodes < 1 or ranks % nodes:
            sizes = ", ".join(str(n) for n in range(1, ranks + 1) if not ranks % n)
            raise SetupError(
                f"{nodes} nodes cannot share {ranks} ranks evenly: set --nodes to one of {sizes}"
            )
        if not 0 <= args.node < nodes:
            raise SetupError(f"--node must be from 0 to {nodes - 1}, not {args.node}")
        self.is_child = args.rank is not None
        self._here = range(args.node * ranks // nodes, (args.node + 1) * ranks // nodes)
        self.rank: int = args.rank if self.is_child else self._here.start
        self.host = own_address if nodes > 1 else LOOPBACK  # where other ranks reach this one
        self._children: list[subprocess.Popen[bytes]] = []
        leader = _address(args.leader) if nodes > 1 or self.is_child else (LOOPBACK, 0)
        listen = args.host if nodes > 1 else LOOPBACK, 0 if self.rank else leader[1]
        self.crew = Crew(sharding, self.rank, nodes, listen, self._exit)
        self.first = leader if self.rank else (self.host, self.crew.port)  # rank 0
        if self.is_child:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # which ends even a frozen one
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    @property
    def replica(self) -> int | None:
        """The one that it leads, if any."""
        leaders = self.crew.leaders
        return leaders.index(self.rank) if self.rank in leaders else None

    def start_children(self, argv: list[str]) -> None:
        """Call it on the main thread: a child ends with the thread that started it."""
        cut = argv.index("--") if "--" in argv else len(argv)
        for rank in () if self.is_child else self._here[1:]:
            own = [f"--rank={rank}", f"--leader={joined(*self.first)}"]
            command = [sys.executable, "-P", "-m", "tandem", "worker", *argv[:cut], *own, *argv[cut:]]
            self._children.append(child := subprocess.Popen(command, stdin=subprocess.DEVNULL))
            threading.Thread(target=self._watch, args=(rank, child), daemon=True).start()

    def _watch(self, rank: int, child: "subprocess.Popen[bytes]") -> None:
        code = child.wait()
        how = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
        self.crew.end(End(1, f"rank {rank} {how}"))

    def _exit(self, end: End) -> NoReturn:
        for child in self._children:
            with suppress(OSError):
                child.kill()
        if self.is_child:
            pass  # the first rank of its node says why
        elif end.code == SETUP_EXIT_CODE:
            SetupError(end.cause).report()
        elif end.cause:
            log.error("the worker ends, since %s", end.cause)
        os._exit(end.code)


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(text: str | None) -> Address:
    host, _, port = (text or "").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise SetupError(f"a worker on several nodes needs --leader HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)
