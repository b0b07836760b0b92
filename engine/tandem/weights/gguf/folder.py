"""A folder with a GGUF file's config and tokenizer, and a link to the file. It ends with the process."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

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
    try:
        folder = Path(tempfile.mkdtemp(prefix="tandem-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        (folder / LINK).symlink_to(file)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    except OSError as error:
        raise SetupError(
            f"cannot write the tokenizer of {file} ({error}): point TMPDIR at a folder"
        ) from None
    return folder
