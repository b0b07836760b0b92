"""What a training loop tells a worker: see `protocol.training`.

These commands take turns. Whenever weights or memory change, the loop is paused and no page is held, and
requests that were running compute their tokens again afterwards.
"""

import functools
import os
from collections.abc import Callable, Generator
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tandem.cache.names import root_name
from tandem.config.errors import SetupError
from tandem.protocol.commands import NoArguments
from tandem.protocol.training import Commit, Folder, Missed, Piece, Staging, Update
from tandem.worker.command_runner import STILL, CommandError, Result, Steps, Table, Wait, on_thread, wait_for

if TYPE_CHECKING:
    from tandem.runner import updates
    from tandem.runner.runner import Runner
    from tandem.worker.loop import Loop

Work = Generator[Wait, None, None]


def in_turn(work: Callable[["Loop", Any], Work | None]) -> Callable[["Loop", Any], Steps]:
    @functools.wraps(work)
    def handler(loop: "Loop", arguments: Any) -> Steps:
        residence = loop.runner.residence
        if residence.busy:
            yield lambda: not residence.busy
        residence.busy = True
        try:
            yield from work(loop, arguments) or ()
        except SetupError as error:
            raise CommandError(str(error)) from None
        finally:
            residence.busy = False
        return describe(loop)

    return handler


def describe(loop: "Loop", _: NoArguments | None = None) -> Result:
    residence = loop.runner.residence
    return {"paused": loop.paused, "released": residence.released, "weights": residence.digest}


@in_turn
def pause(loop: "Loop", _: NoArguments) -> Work:
    loop.paused = True
    yield STILL


@in_turn
def resume(loop: "Loop", _: NoArguments) -> None:
    if loop.runner.residence.released:
        raise CommandError("its memory is released: retake it first")
    loop.paused = False


@in_turn
def release(loop: "Loop", _: NoArguments) -> Work:
    runner = _on_one_rank(loop)
    if not runner.residence.released:
        loop.paused = True
        yield from loop.vacate_pool()
        loop.scheduler.pool.flush()  # the other tiers' pages stay good
        runner.residence.release(runner.cool_down)


@in_turn
def retake(loop: "Loop", _: NoArguments) -> None:
    runner = loop.runner
    if runner.residence.released:
        try:
            runner.residence.retake()
            runner.warm_up(lambda _: None)
        except RuntimeError as error:
            if not runner.residence.released:
                runner.residence.release(runner.cool_down)
            cause = str(error).partition("\n")[0]
            raise CommandError(
                f"its memory stays released, so free the device and ask again: {cause}"
            ) from None


@in_turn
def append(loop: "Loop", piece: Piece) -> Work:
    update = _update(loop, piece.update)
    yield from on_thread(loop, lambda: update.append(piece.data))


def stage(loop: "Loop", staging: Staging) -> Steps:
    result = yield from _stage(loop, staging)
    assert loop.runner.update and loop.runner.update.staged
    return result | {"staged": loop.runner.update.staged.digest}


@in_turn
def _stage(loop: "Loop", staging: Staging) -> Work:
    update = _update(loop, staging.update)
    yield from on_thread(loop, lambda: update.stage(staging.path))


@in_turn
def discard(loop: "Loop", named: Update) -> None:
    _discard(loop, named.update)


@in_turn
def catch_up(loop: "Loop", missed: Missed) -> Work:
    """Every router asks for it, and the first is enough."""
    if loop.runner.capacity.updated_at >= missed.updated_at:
        return
    if missed.path is None:
        raise CommandError("it was sent as tensors")
    update = _update(loop, "missed")
    try:
        yield from on_thread(loop, lambda: update.stage(missed.path))
        if not (update.staged and update.staged.digest == missed.digest):
            raise CommandError(f"{missed.path!r:.200} has changed since the other workers read it")
        yield from _commit(loop, Commit(update.name, missed.updated_at, missed.path))
    finally:
        _discard(loop, update.name)


def _commit(loop: "Loop", named: Commit) -> Work:
    runner, update = loop.runner, loop.runner.update
    if not (update and update.name == named.update and update.staged):
        raise CommandError("that update is not staged here")
    was_paused, loop.paused = loop.paused, True
    yield from loop.vacate_pool()
    try:
        update.commit()
    except Exception as error:
        loop.post(functools.partial(_die, error))
        raise
    capacity = replace(
        runner.capacity,
        fingerprint=runner.residence.fingerprint,
        updated_at=named.updated_at,
        updated_from=(named.path, update.staged.digest) if named.path else None,
    )
    _discard(loop, update.name)
    runner.capacity = loop.engine.capacity = capacity
    loop.scheduler.root = root_name(capacity.fingerprint)
    _, deleting = loop.flush_cache()
    loop.paused = was_paused
    loop.announce()
    if deleting:
        yield from wait_for(loop, deleting)


@in_turn
def save(loop: "Loop", folder: Folder) -> Work:
    _on_one_rank(loop)
    if not os.path.isabs(folder.path):
        raise CommandError(f"{folder.path!r:.200} is not an absolute path")
    try:
        yield from on_thread(loop, lambda: loop.runner.residence.save(Path(folder.path)))
    except (OSError, ValueError) as error:
        raise CommandError(f"nothing was saved: {error}") from None


def _on_one_rank(loop: "Loop") -> "Runner":
    if loop.runner.residence.parts.ranks.sharding.splits_model:
        raise CommandError("it is not supported on a worker with `engine.tp`, `pp` or `ep` above 1")
    return loop.runner


def _update(loop: "Loop", name: str) -> "updates.Update":
    from tandem.runner import updates

    runner = _on_one_rank(loop)
    if runner.update and runner.update.name != name:
        if not runner.update.abandoned:
            raise CommandError("another update is under way")
        _discard(loop, runner.update.name)
    runner.update = runner.update or updates.Update(name, runner.residence)
    runner.update.touched_at = monotonic()
    return runner.update


def _discard(loop: "Loop", name: str) -> None:
    if (update := loop.runner.update) and update.name == name:
        update.close()
        loop.runner.update = None


def _die(cause: Exception) -> None:
    """Its streams go on elsewhere. Serving from half of an update would be worse."""
    raise RuntimeError("the weights were only partly replaced") from cause


COMMANDS: Table = {
    "weights": (NoArguments, describe),
    "pause": (NoArguments, pause),
    "resume": (NoArguments, resume),
    "release": (NoArguments, release),
    "retake": (NoArguments, retake),
    "weights.append": (Piece, append),
    "weights.stage": (Staging, stage),
    "weights.commit": (Commit, in_turn(_commit)),
    "weights.catch_up": (Missed, catch_up),
    "weights.discard": (Update, discard),
    "save": (Folder, save),
}
