"""The arguments of a worker's commands, and a way to send one with no router.

| Name      | Arguments          | Result                                              |
|-----------|--------------------|-----------------------------------------------------|
| `flush`   | none               | `pages`: how many it forgot, in all tiers           |
| `role`    | `RoleArguments`    | `role`; a new `Status` goes to every router first   |
| `warm`    | `messages.Peer`    | `tokens`: fetched from that peer's hottest prefixes |
| `profile` | `ProfileArguments` | `steps`: how many it covers; `file`, on the worker  |
"""

from time import monotonic
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tandem.config.engine import Role
from tandem.protocol.connection import dial
from tandem.protocol.framing import ROUTER_PATH, FrameReader, encode
from tandem.protocol.messages import Command, Reply, ToRouter


class NoArguments(Struct, forbid_unknown_fields=True):
    pass


class RoleArguments(Struct, forbid_unknown_fields=True):
    role: Role


class ProfileArguments(Struct, forbid_unknown_fields=True):
    kind: Literal["trace", "memory", "nsight"] = "trace"
    steps: Annotated[int, Meta(ge=1, le=1000)] = 10
    seconds: Annotated[float, Meta(gt=0, le=600)] = 30  # it ends after this long with the steps that it has
    stacks: bool = False  # these two are for a trace
    shapes: bool = False


def call(
    host: str, port: int, name: str, arguments: dict[str, Any], timeout: float, key: str | None = None
) -> Reply:
    """Send one command on a link of its own, and wait. Raises `OSError`, or `FrameError` for no worker."""
    deadline = monotonic() + timeout
    reader: FrameReader[ToRouter] = FrameReader(ToRouter)
    with dial(host, port, ROUTER_PATH, timeout, key) as sock:
        sock.sendall(encode(Command(0, name, arguments)))
        while data := sock.recv(1 << 16):
            for message in reader.feed(data):
                if isinstance(message, Reply):
                    return message
            if monotonic() > deadline:  # heartbeats keep the socket from timing out
                raise TimeoutError(f"the worker did not answer `{name}` within {timeout:g} s")
    raise ConnectionError(f"the worker closed the link before it answered `{name}`")
