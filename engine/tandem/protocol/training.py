"""The commands that a training loop needs. Each result has `paused`, `released` and `weights`.

| Name              | Arguments | Does                                             |
|-------------------|-----------|--------------------------------------------------|
| `weights`         | none      | Nothing                                          |
| `pause`           | none      | Stops launching steps, until `resume`            |
| `release`         | none      | Pauses; gives up device memory until `retake`    |
| `weights.append`  | `Piece`   | Collects the bytes of a safetensors file         |
| `weights.stage`   | `Staging` | Reads and checks an update, and changes nothing  |
| `weights.commit`  | `Commit`  | Puts a staged update in place                    |
| `weights.catch_up`| `Missed`  | Stages and commits an update that others have    |
| `weights.discard` | `Update`  | Forgets an update                                |
| `save`            | `Folder`  | Writes a sharded checkpoint                      |

An update is staged on every worker before it is committed on any. The result of staging also has `staged`:
the digest that `weights` would become.
"""

from msgspec import Struct


class Update(Struct, forbid_unknown_fields=True):
    update: str  # a name that its sender made up


class Piece(Update):
    data: bytes


class Staging(Update):
    path: str | None = None  # a folder with a whole checkpoint; if None, the pieces hold some of the tensors


class Commit(Update):
    updated_at: int = 0  # these two are for `Capacity`
    path: str | None = None


class Missed(Struct, forbid_unknown_fields=True):
    path: str | None  # None if it was sent as tensors
    digest: str  # what the folder held when the others read it
    updated_at: int


class Folder(Struct, forbid_unknown_fields=True):
    path: str
