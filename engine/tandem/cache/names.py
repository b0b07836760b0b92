"""Names of pages.

A name is the 128-bit hash of the previous page's name and this page's tokens, so it stands for the whole
prefix, and a table of names is a radix tree whose edges are pages.
"""

from array import array

from xxhash import xxh3_128_digest


def root_name(fingerprint: str) -> bytes:
    """The name of the empty prefix. Workers whose pages differ share no name."""
    return xxh3_128_digest(fingerprint.encode())


def extend_names(names: list[bytes], root: bytes, tokens: "array[int]", page_size: int) -> None:
    """Append the names of the whole pages of `tokens` that `names` does not cover yet."""
    data = tokens[len(names) * page_size :].tobytes()
    size = page_size * tokens.itemsize
    name = names[-1] if names else root
    for end in range(size, len(data) + 1, size):
        name = xxh3_128_digest(name + data[end - size : end])
        names.append(name)


def content_name(root: bytes, tokens: "array[int]") -> bytes:
    """One name for all of `tokens`, a partial last page included."""
    return xxh3_128_digest(root + tokens.tobytes())
