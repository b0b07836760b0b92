"""Adapters, as routers and workers speak of them. A request names its adapter by content, never by name.

| Command          | Arguments | Does                                                                |
|------------------|-----------|---------------------------------------------------------------------|
| `adapters.read`  | `Folder`  | Checks a folder, takes it into host memory, and gives its `digest`  |
| `adapters.name`  | `Names`   | Takes those that are newer than its own, and sends a new `Status`   |

Workers keep the names so that routers, which share no state, learn them from each other.
"""

from collections.abc import Mapping

from msgspec import Struct

UNREADABLE = "cannot read the adapter: "  # starts the detail of a refusal that waiting will not mend


class Adapter(Struct, frozen=True, array_like=True):
    digest: str
    path: str  # where a worker that lacks it may find it


class Named(Struct, frozen=True, array_like=True):
    """What a name stands for. Of two, the later counts."""

    since: int  # nanoseconds
    adapter: Adapter | None  # None once it is unloaded
    declared: bool = False  # by an InferenceService, whose operator unloads it when it no longer is


class Names(Struct, forbid_unknown_fields=True):
    names: dict[str, Named]


class OnDevice(Struct, tag=True):
    """A worker's `Status.adapters_on_device` has changed."""

    digests: list[str]


def newer(names: Mapping[str, Named], than: Mapping[str, Named]) -> dict[str, Named]:
    return {name: one for name, one in names.items() if name not in than or one.since > than[name].since}
