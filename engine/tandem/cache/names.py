"""Names of pages.

A name is the 128-bit hash of the previous page's name and this page's tokens, so it stands for the whole
prefix, and a table of names is a radix tree whose edges are pages. The page in which a picture begins adds
its digest and place, so the tokens that stand in for two pictures never share a name.
"""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256

from xxhash import xxh3_128_digest

from tandem.protocol.adapters import Adapter
from tandem.protocol.media import Media

NAME_BYTES = 16
KEY_BYTES = 8


def root_name(fingerprint: str, salt: str = "", adapter: Adapter | None = None) -> bytes:
    """The name of the empty prefix. Workers whose pages differ share no name, nor do salts or adapters."""
    return salted(xxh3_128_digest(fingerprint.encode()), salt, adapter)


def salted(root: bytes, salt: str, adapter: Adapter | None = None) -> bytes:
    if adapter:  # no text has this byte, so no salt can stand in for an adapter
        root = sha256(root + b"\xff" + adapter.digest.encode()).digest()[:NAME_BYTES]
    return sha256(root + salt.encode(errors="surrogatepass")).digest()[:NAME_BYTES] if salt else root


def extend_names(
    names: list[bytes], root: bytes, tokens: "array[int]", page_size: int, media: Sequence[Media] = ()
) -> None:
    """Append the names of the whole pages of `tokens` that `names` does not cover yet."""
    data = tokens[len(names) * page_size :].tobytes()
    size = page_size * tokens.itemsize
    name = names[-1] if names else root
    for end in range(size, len(data) + 1, size):
        if media:
            name = _with_media(name, media, len(names) * page_size, page_size)
        name = xxh3_128_digest(name + data[end - size : end])
        names.append(name)


def _with_media(name: bytes, media: Sequence[Media], start: int, count: int) -> bytes:
    for piece in media:
        if start <= piece.start < start + count:
            name = sha256(name + piece.start.to_bytes(4, "little") + piece.pixels.digest).digest()
    return name


def content_name(root: bytes, tokens: "array[int]", media: Sequence[Media] = ()) -> bytes:
    """One name for all of `tokens`, a partial last page included."""
    return xxh3_128_digest(_with_media(root, media, 0, len(tokens)) + tokens.tobytes())


def pack_keys(names: Iterable[bytes]) -> bytes:
    """A key is the start of a name: enough for a router's hint, too little to trust a page's bytes by."""
    return b"".join([name[:KEY_BYTES] for name in names])


def unpack_keys(packed: bytes) -> list[int]:
    return array("Q", packed).tolist()


def page_keys(root: bytes, tokens: bytes, page_size: int, media: Sequence[Media] = ()) -> list[int]:
    """The key of each whole page of `tokens`, which are packed as in a `Submit`."""
    names: list[bytes] = []
    extend_names(names, root, array("i", tokens), page_size, media)
    return unpack_keys(pack_keys(names))


def split_names(packed: bytes) -> list[bytes]:
    return [packed[at : at + NAME_BYTES] for at in range(0, len(packed), NAME_BYTES)]
