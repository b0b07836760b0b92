"""What a worker can be told to do. `protocol.commands` has the arguments, `command_runner` the rules."""

from typing import TYPE_CHECKING

from tandem.protocol.commands import NoArguments, ProfileArguments, RoleArguments
from tandem.protocol.messages import Peer
from tandem.worker import adapters, profiling, training, warming
from tandem.worker.command_runner import Result, Steps, Table, wait_for

if TYPE_CHECKING:
    from tandem.worker.loop import Loop


def flush(loop: "Loop", _: NoArguments) -> Steps:
    pages, deleting = loop.flush_cache()
    if deleting:
        yield from wait_for(loop, deleting)
    return {"pages": pages}


def change_role(loop: "Loop", arguments: RoleArguments) -> Result:
    """Only routers act on a role: every worker can do the whole job."""
    loop.role = arguments.role
    loop.announce()
    return {"role": loop.role}


COMMANDS: Table = {
    "flush": (NoArguments, flush),
    "role": (RoleArguments, change_role),
    "warm": (Peer, warming.warm),
    "hottest": (NoArguments, warming.hottest),
    "profile": (ProfileArguments, profiling.profile),
    **training.COMMANDS,
    **adapters.COMMANDS,
}
