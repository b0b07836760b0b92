"""Run one worker: a model, its cache and the step loop."""

import argparse
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn, get_args

from tandem.config.adapters import adapters_from, add_lora_flag, with_room_for
from tandem.config.engine import EngineSettings, Role
from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags
from tandem.config.sharding import Sharding
from tandem.parallel.messages import End
from tandem.worker.ranks import RankProcess, add_node_flags, joined

if TYPE_CHECKING:
    from tandem.runner.runner import Runner
    from tandem.worker.loop import Loop
    from tandem.worker.worker import Worker

log = logging.getLogger("tandem.worker")
Progress = Callable[[str], None]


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
    parser.add_argument("--restarted", action="store_true", help="Skip a --lora that cannot be read.")
    add_lora_flag(parser)
    add_node_flags(parser)
    add_flags(parser, EngineSettings, "engine")
    return parser.parse_args(argv)


def main(argv: list[str]) -> int:
    args = parse(argv)
    settings = with_room_for({} if args.restarted else adapters_from(args), from_flags(EngineSettings, args))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("tandem").setLevel(logging.INFO)

    args.id = args.id or f"{socket.gethostname()}:{args.port}"
    args.advertise = args.advertise or _own_address(args.host)
    try:
        if (sharding := Sharding.of(settings)).ranks * args.nodes == 1 and not args.node:
            _run_alone(args, settings)
        else:
            _run_rank(args, argv, settings, sharding)
    except SetupError as error:
        _exit(error.report())
    except KeyboardInterrupt:
        _exit(130)
    except Exception:
        log.exception("the worker cannot go on")
        _exit(1)
    _exit(0)


def _run_alone(args: argparse.Namespace, settings: EngineSettings) -> None:
    from tandem.worker.worker import Worker

    worker = Worker(args.id, args.role, args.host, args.port, args.revision)
    signal.signal(signal.SIGTERM, lambda *_: worker.drain() if worker.loop else _exit(0))
    progress = _progress(worker)
    runner = _import_loader(progress).load_runner(args.model, settings, progress)
    worker.on_stuck = _give_up
    worker.serve(_make_loop(worker, runner, args, settings, progress))


def _give_up() -> None:
    """Only a new process can serve again."""
    log.error("a step does not end")
    _exit(1)


def _run_rank(
    args: argparse.Namespace, argv: list[str], settings: EngineSettings, sharding: Sharding
) -> None:
    from tandem.worker.worker import OtherNode, Worker

    process = RankProcess(args, sharding, args.advertise)
    crew, replica = process.crew, process.replica
    signal.signal(signal.SIGTERM, lambda *_: crew.ask_to_drain())
    worker = node = None
    if args.node and not process.is_child:
        node = OtherNode(args.id, args.role, args.host, args.port, args.revision)
        node.is_ready = lambda: crew.ready
    if replica is not None:
        # The first node's id and port are the worker's, and so are those of its first replica.
        name, port = (f"{args.id}.dp{replica}", 0) if replica else (args.id, args.port)
        worker = Worker(name, args.role, args.host, port, args.revision)
    progress = _progress(node or worker, quiet=process.is_child)
    process.start_children(argv)

    def run() -> None:
        endpoint = joined(args.advertise, worker.server.port) if worker else ""
        crew.meet(process.first, process.host, endpoint, progress)
        if worker and crew.roster and not replica:
            worker.ranks = [crew.roster.ranks[rank].endpoint for rank in crew.leaders[1:]]
        runner = _import_loader(progress).load_rank(args.model, settings, progress, crew, process.first[0])
        assert worker
        loop = _make_loop(worker, runner, args, settings, progress)
        crew.drain, crew.is_stuck = lambda: loop.post(worker.drain), lambda: loop.stuck
        crew.wake = lambda: loop.post(lambda: None)
        crew.become_ready()
        worker.serve(loop, crew.may_leave)
        crew.end(End(0))

    crew.guarded(run)()


def _progress(worker: "Worker | None", quiet: bool = False) -> Progress:
    def progress(text: str) -> None:
        log.log(logging.DEBUG if quiet else logging.INFO, "%s", text)
        if worker:
            worker.report_progress(text)

    return progress


def _import_loader(progress: Progress) -> ModuleType:
    progress("importing torch")
    gc.disable()  # imports make many objects that live for ever
    from tandem.runner import build

    gc.freeze()
    gc.enable()
    return build


def _make_loop(
    worker: "Worker", runner: "Runner", args: argparse.Namespace, settings: EngineSettings, progress: Progress
) -> "Loop":
    from tandem.tiers.mooncake import Mooncake
    from tandem.tiers.setup import open_tiers
    from tandem.worker.adapters import load_at_start
    from tandem.worker.loop import Loop

    mooncake = Mooncake(runner.pages, args.transport, args.advertise)
    if args.role != "mixed":  # a mixed worker starts it once it has peers
        progress(f"starting Mooncake on {mooncake.transport}")
        mooncake.start()
    host = None if runner.capacity.abilities.encoder else open_tiers(runner.pages, settings)  # no KV to keep
    loop = Loop(runner, mooncake, worker.links, host, settings)
    worker.model_metrics = runner.metrics
    if args.lora:
        progress("reading the adapters")
        load_at_start(loop, adapters_from(args), args.restarted)

    # Requests form no cycles, so the collector has little to find, and its pauses would stall the device.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
    sys.setswitchinterval(0.001)  # the longest that another thread keeps the loop waiting
    log.info("ready on %s port %d", args.host, worker.server.port)
    return loop


def _own_address(host: str) -> str:
    """`host`, unless it stands for every interface."""
    return socket.gethostname() if host in ("", "0.0.0.0", "::") else host


def _exit(code: int) -> NoReturn:
    """End at once: Mooncake's and the device's threads can hang or crash an orderly shutdown."""
    os._exit(code)
