"""Run one worker: a model, its cache and the step loop."""

import argparse
import gc
import logging
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, NoReturn, get_args

from tandem.config.engine import EngineSettings, Role
from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags

if TYPE_CHECKING:
    from tandem.worker.worker import Worker

log = logging.getLogger("tandem.worker")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tandem worker", description=__doc__, allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument("--host", default="127.0.0.1", help="Address to listen on. Default: %(default)s.")
    parser.add_argument("--port", type=int, default=8100, help="Port to listen on. Default: %(default)s.")
    parser.add_argument(
        "--role", choices=get_args(Role), default="mixed", help="What routers use it for. Default: mixed."
    )
    parser.add_argument("--id", help="Its name in /admin/workers. Default: the machine's name and the port.")
    parser.add_argument(
        "--revision", default="", help="Pages and streams move only between workers that have the same."
    )
    parser.add_argument("--advertise", help="Address at which peers read its pages. Default: --host.")
    parser.add_argument(
        "--transport",
        choices=("auto", "tcp", "rdma", "ipc"),
        default="auto",
        help="How pages move between workers. `auto` is rdma where there is a device for it, else tcp. "
        "`ipc` is for workers of one machine that see each other's GPU.",
    )
    add_flags(parser, EngineSettings, "engine")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    settings = from_flags(EngineSettings, args)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("tandem").setLevel(logging.INFO)

    from tandem.worker.worker import Worker

    name = args.id or f"{socket.gethostname()}:{args.port}"
    worker = Worker(name, args.role, args.host, args.port, args.revision)
    signal.signal(signal.SIGTERM, lambda *_: worker.drain() if worker.loop else _exit(0))
    try:
        _load_and_serve(worker, args, settings)
    except SetupError as error:
        _exit(error.report())
    except KeyboardInterrupt:
        _exit(130)
    except Exception:
        log.exception("the worker cannot go on")
        _exit(1)
    _exit(0)


def _load_and_serve(worker: "Worker", args: argparse.Namespace, settings: EngineSettings) -> None:
    def progress(text: str) -> None:
        log.info("%s", text)
        worker.report_progress(text)

    progress("importing torch")
    gc.disable()  # imports make many objects that live for ever
    from tandem.runner.load import load_runner
    from tandem.tiers.mooncake import Mooncake
    from tandem.tiers.setup import open_tiers
    from tandem.worker.loop import Loop

    gc.freeze()
    gc.enable()
    runner = load_runner(args.model, settings, progress)
    mooncake = Mooncake(runner.pages, args.transport, args.advertise or _own_address(args.host))
    if args.role != "mixed":  # a mixed worker starts it once it has peers
        progress(f"starting Mooncake on {mooncake.transport}")
        mooncake.start()
    host = None if runner.capacity.abilities.encoder else open_tiers(runner.pages, settings)  # no KV to keep
    loop = Loop(runner, mooncake, worker.links, host, settings)

    # Requests form no cycles, so the collector has little to find, and its pauses would stall the device.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    sys.setswitchinterval(0.001)  # the longest that another thread keeps the loop waiting
    log.info("ready on %s port %d", args.host, worker.server.port)
    worker.serve(loop)


def _own_address(host: str) -> str:
    """`host`, unless it stands for every interface."""
    return socket.gethostname() if host in ("", "0.0.0.0", "::") else host


def _exit(code: int) -> NoReturn:
    """End at once: Mooncake's and the device's threads can hang or crash an orderly shutdown."""
    os._exit(code)
