"""Serve the OpenAI API in front of running workers.

This is what a router pod runs, and what `tandem serve` starts beside its workers.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import sys

from tandem.config.errors import SetupError
from tandem.config.flags import add_flags, from_flags
from tandem.config.keys import add_key_flags, keys_from
from tandem.config.router import RouterSettings


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not host:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    host.encode("idna")  # raises a ValueError, which argparse reports, for what can be no host name
    return host, _port(port)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tandem router", description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="MODEL", help="A hub id or a folder. Its weights are not read.")
    parser.add_argument("--host", default="127.0.0.1", help="Address to listen on. Default: 127.0.0.1.")
    parser.add_argument("--port", type=_port, default=8000, help="Port to listen on. Default: 8000.")
    workers = parser.add_mutually_exclusive_group(required=True)
    workers.add_argument(
        "--worker",
        type=_address,
        action="append",
        metavar="HOST:PORT",
        help="A worker. Repeatable.",
    )
    workers.add_argument(
        "--discover", type=_address, metavar="NAME:PORT", help="A DNS name whose addresses are the workers."
    )
    parser.add_argument(
        "--wait-for-all", action="store_true", help="Fail /health until each --worker has been ready once."
    )
    parser.add_argument(
        "--successor",
        type=_address,
        metavar="HOST:PORT",
        help="Where a router that is stopping, and has no worker, passes the requests that it holds.",
    )
    add_flags(parser, RouterSettings, "router")
    add_key_flags(parser)
    return parser


def hide_torch() -> None:
    """Make this process one in which torch is not installed, or transformers would load it."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it would remark on that


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    settings, keys = from_flags(RouterSettings, args), keys_from(args)
    if args.wait_for_all and args.discover:
        raise SetupError("--wait-for-all needs a list of workers: give --worker in place of --discover")
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # an exception could land where it is ignored
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("tandem").setLevel(logging.INFO)
    hide_torch()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # texts come one at a time

    from tandem.api.app import build_app
    from tandem.api.guards.successor import Successor
    from tandem.api.server import listen, serve
    from tandem.router import discovery
    from tandem.router.dispatcher import Dispatcher
    from tandem.router.link import Address
    from tandem.weights.source import model_folder

    folder = model_folder(args.model, weights=False)
    dispatcher = Dispatcher(settings)

    def stranded() -> bool:
        """The server closes its listener when it begins to stop."""
        return listener.fileno() < 0 and all(link.state == "dead" for link in dispatcher.fleet.workers())

    url = args.successor and f"http://{Address(*args.successor)}"
    successor = Successor(url, stranded, settings.worker_wait_seconds) if url else None
    app = build_app(args.model, folder, settings, keys, dispatcher, args.wait_for_all, successor)
    if args.discover:
        listings = discovery.from_dns(Address(*args.discover))
    else:
        listings = discovery.fixed([Address(*worker) for worker in args.worker])

    async def beside() -> None:
        await asyncio.gather(dispatcher.run(listings), *([successor.watch()] if successor else []))

    with contextlib.closing(app):
        listener = listen(args.host, args.port)
        # While it serves, uvicorn takes the signal, finishes the open streams, and then passes it on to this.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        serve(app, listener, beside())
    return 0
