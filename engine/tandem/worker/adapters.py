"""The names of adapters that a worker keeps for routers, and the commands of `protocol.adapters`."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client.core import Metric

from tandem.config.adapters import CONFIG, WEIGHTS
from tandem.config.errors import SetupError
from tandem.protocol.adapters import Adapter, Named, Names, newer
from tandem.protocol.training import Folder
from tandem.scheduler.adapters import AdapterSlots
from tandem.worker.command_runner import CommandError, Steps, Table, wait_for
from tandem.worker.metrics import counter, gauge

if TYPE_CHECKING:
    from tandem.worker.loop import Loop

log = logging.getLogger(__name__)


def load_at_start(loop: "Loop", paths: dict[str, str], restarted: bool) -> None:
    """Raises `SetupError`. A name dates from its files, so what /admin has done since outlasts a restart."""
    for name, path in paths.items():
        slots = _slots(loop)
        reading = slots.store.read(path)
        if error := reading.exception():
            if not restarted:
                raise SetupError(f"--lora {name}: {error}")
            log.warning("going on without --lora %s: %s", name, error)
            continue
        slots.adopt(reading)
        written = max(Path(path, file).stat().st_mtime_ns for file in (CONFIG, WEIGHTS))
        _take(loop, {name: Named(min(written, time.time_ns()), Adapter(reading.result(), path))})


def read(loop: "Loop", folder: Folder) -> Steps:
    slots = _slots(loop)
    reading = slots.store.read(folder.path)
    try:
        digest = yield from wait_for(loop, reading)
    except SetupError as error:
        raise CommandError(str(error)) from None
    slots.adopt(reading)
    return {"digest": digest}


def name(loop: "Loop", given: Names) -> Steps:
    slots = _slots(loop)
    if news := newer(given.names, loop.adapter_names):
        _take(loop, news)
        loop.announce()
    # One at a time, so that a request's adapter never queues behind hundreds.
    for name, named in news.items():
        if named.adapter and loop.adapter_names[name] is named:
            try:
                yield from wait_for(loop, slots.hold(named.adapter))
            except SetupError as error:
                log.warning("requests for the adapter %r go to other workers: %s", name, error)
    return {"adapters": list(news)}


def adapter_metrics(slots: AdapterSlots) -> Iterator[Metric]:
    yield gauge("adapters_in_host_memory", "Adapters in host memory.", slots.in_host_memory)
    yield gauge("adapters_on_device", "Adapters that have a slot on the device.", len(slots.on_device))
    yield counter("adapter_copies", "Times that an adapter was copied into a slot.", slots.copies)


def _take(loop: "Loop", news: dict[str, Named]) -> None:
    loop.adapter_names = names = loop.adapter_names | news
    _slots(loop).keep({named.adapter.digest for named in names.values() if named.adapter})


def _slots(loop: "Loop") -> AdapterSlots:
    if not loop.scheduler.adapters:
        raise CommandError("it has no room for adapters: set `engine.loraSlots` (--lora-slots)")
    return loop.scheduler.adapters


COMMANDS: Table = {"adapters.read": (Folder, read), "adapters.name": (Names, name)}
