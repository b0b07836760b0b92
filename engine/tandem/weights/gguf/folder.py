"""A folder with a GGUF file's config and tokenizer, and a link to the file.

It is named by its content and appears whole, so processes share it and it is never stale.
"""

import functools
import json
import os
import tempfile
from pathlib import Path

import xxhash

from tandem.config.errors import SetupError
from tandem.weights.gguf.header import read_header
from tandem.weights.gguf.model import config_of
from tandem.weights.gguf.vocabulary import end_tokens, tokenizer_of

LINK = "tandem-model.gguf"


def folder_for(file: Path) -> Path:
    status = file.stat()
    return _folder(file.absolute(), status.st_size, status.st_mtime_ns)


@functools.cache
def _folder(file: Path, *version: int) -> Path:
    header = read_header(file)
    try:
        config = config_of(header, file) | {"eos_token_id": end_tokens(header.metadata)}
        config["bos_token_id"] = header.metadata.get("tokenizer.ggml.bos_token_id")
        tokenizer, tokenizer_config = tokenizer_of(header.metadata)
    except KeyError as error:
        raise SetupError(f"cannot use {file}: it lacks {error}") from None
    except Exception as error:  # metadata may be of any type, and `tokenizers` raises the base class
        raise SetupError(f"cannot use {file}: {error}") from None
    texts = {
        "config.json": json.dumps(config),
        "tokenizer_config.json": json.dumps(tokenizer_config),
        "tokenizer.json": tokenizer.to_str(),
    }
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tandem", "gguf").expanduser()
    folder = cache / xxhash.xxh3_128_hexdigest(os.fsencode(file) + "".join(texts.values()).encode())
    try:
        if not folder.is_dir():
            _write(folder, texts, file)
    except OSError as error:
        if not folder.is_dir():  # or else another process was first
            raise SetupError(f"cannot write in {cache} ({error.strerror}): set XDG_CACHE_HOME") from None
    return folder


def _write(folder: Path, texts: dict[str, str], file: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        (draft / LINK).symlink_to(file)
        for name, text in texts.items():
            (draft / name).write_text(text, "utf-8")
        draft.rename(folder)
