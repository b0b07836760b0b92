"""Keeps a router and its workers running as local processes, by the same plan that keeps pods.

Everything starts at once, and nothing waits for anything else: the router finds each worker when it is up.
A worker keeps its port across restarts, so the router's list of workers never changes.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator

from tandem.config.adapters import with_room_for
from tandem.config.engine import Role
from tandem.config.flags import to_flags
from tandem.config.keys import ADMIN_KEY, API_KEY, Keys
from tandem.config.service import ServiceSpec
from tandem_operator.local import hardware
from tandem_operator.local.display import Display
from tandem_operator.local.example import has_chat_template
from tandem_operator.local.ports import LOOPBACK, reachable, reserve
from tandem_operator.local.slot import RouterSlot, Slot, WorkerSlot
from tandem_operator.plan import Start, Worker, plan, pools_of

# -P keeps the user's current folder, which may hold a `tokenizers/` of its own, off the import path.
TANDEM = [sys.executable, "-P", "-m", "tandem"]
TICK = 0.1
GRACE = 5.0  # seconds from SIGTERM to SIGKILL


def serve(spec: ServiceSpec, host: str, port: int, keys: Keys, adapters: dict[str, str]) -> None:
    """Run the service until a signal stops it. Raises SetupError."""
    with contextlib.ExitStack() as ports:
        asyncio.run(Supervisor(spec, ports.enter_context(reserve(host, port)), ports, keys, adapters).run())


class Supervisor:
    def __init__(
        self,
        spec: ServiceSpec,
        front: socket.socket,
        ports: contextlib.ExitStack,
        keys: Keys,
        adapters: dict[str, str],
    ) -> None:
        self._spec, self._keys, self._adapters = spec, keys, adapters
        self._address = reachable(front)
        self._display = Display()
        self._signals = 0
        self._pools = pools_of(spec)
        self._roles: dict[str, Role] = {a.id: a.role for a in plan(self._pools, []) if isinstance(a, Start)}
        addresses = {name: reachable(ports.enter_context(reserve(LOOPBACK))) for name in self._roles}
        self._workers = {slot.name: slot for slot in self._worker_slots(addresses)}
        host, port = front.getsockname()[:2]
        flags = [f"--host={host}", f"--port={port}", "--wait-for-all", *to_flags(spec.router.settings())]
        flags += [f"--worker={host}:{port}" for host, port in addresses.values()]
        command = [*TANDEM, "router", *flags, "--", spec.model]
        self._router = RouterSlot(
            "router", self._address, command, os.environ | keys.environment(), self._display.say
        )
        self._slots = [self._router, *self._workers.values()]

    def _worker_slots(self, addresses: dict[str, tuple[str, int]]) -> Iterator[Slot]:
        engines = [self._spec.engine_of(role) for role in self._roles.values()]
        gpus = hardware.find_gpus() if any(engine.device != "cpu" for engine in engines) else []
        shares = hardware.share_out(engines, gpus, hardware.find_cores())
        for (name, role), share in zip(self._roles.items(), shares, strict=True):
            host, port = addresses[name]
            flags = [f"--host={host}", f"--port={port}", f"--role={role}", f"--id={name}"]
            flags += [
                f"--transport={share.transport}",
                *to_flags(with_room_for(self._adapters, share.engine)),
            ]
            flags += [f"--lora={adapter}={path}" for adapter, path in self._adapters.items()]
            command = [*TANDEM, "worker", *flags, "--", self._spec.model]
            env = hardware.environment(
                share, {k: v for k, v in os.environ.items() if k not in (API_KEY, ADMIN_KEY)}
            )
            yield WorkerSlot(name, (host, port), command, env, self._display.say)

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, self._count_signal)
        announced = False
        try:
            while not self._signals:
                self._reconcile()
                await asyncio.gather(*(slot.look() for slot in self._slots))
                self._display.progress({slot.name: slot.doing for slot in self._slots})
                if not announced and all(slot.was_ready for slot in self._slots):
                    self._announce()
                    announced = True
                await asyncio.sleep(TICK)
        finally:
            self._display.close()
            await self._stop()

    def _count_signal(self) -> None:
        self._signals += 1

    def _reconcile(self) -> None:
        for action in plan(self._pools, list(self._observe())):
            if isinstance(action, Start):
                # While a dead worker holds its id, the plan offers a new one. We wait a tick for the old id.
                if slot := self._workers.get(action.id):
                    slot.start()
            else:
                self._workers[action.id].clear()
        if not self._router.child:
            self._router.start()
        elif not self._router.child.running:
            self._router.clear()

    def _observe(self) -> Iterator[Worker]:
        for name, slot in self._workers.items():
            if slot.child and slot.child.running:
                yield Worker(name, self._roles[name], "ready" if slot.ready else "starting")
            elif slot.child:
                yield Worker(name, self._roles[name], "dead")

    def _announce(self) -> None:
        host, port = self._address
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        name = self._spec.router.served_model_name or self._spec.model
        chat = bool(self._spec.router.chat_template) or has_chat_template(self._spec.model)
        self._display.ready(url, name, chat, keyed=bool(self._keys.api))

    async def _stop(self) -> None:
        """Ask every child to end. Those that take too long, or until a second signal, are killed."""
        children = [slot.child for slot in self._slots if slot.child]
        for child in children:
            child.terminate()
        # Without a signal, the start has failed, and there is no request to finish.
        deadline = time.monotonic() + (GRACE if self._signals else 0)
        while any(child.running for child in children) and time.monotonic() < deadline and self._signals < 2:
            await asyncio.sleep(TICK / 4)
        for child in children:
            child.close()
