"""The request that `tandem serve` prints for its user to paste."""

import json
import shlex
from pathlib import Path

from tandem.config.keys import API_KEY


def curl_request(url: str, model: str, chat: bool, keyed: bool = False) -> str:
    """A request to paste into a POSIX shell, whatever characters the model's name holds."""
    if chat:
        path = "chat/completions"
        fields: dict[str, object] = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    else:
        path, fields = "completions", {"prompt": "The sky is blue because"}
    body = json.dumps({"model": model, **fields, "max_tokens": 64})
    key = f' -H "Authorization: Bearer ${API_KEY}"' if keyed else ""
    return (
        f"curl {shlex.quote(f'{url}/v1/{path}')} -H 'Content-Type: application/json'{key} \\\n"
        f"  -d {shlex.quote(body)}"
    )


def has_chat_template(model: str) -> bool:
    """Whether a model that is being served, and so is on this machine, can answer a chat."""
    folder = Path(model).expanduser()
    try:
        if not folder.is_dir():
            from huggingface_hub import try_to_load_from_cache

            folder = Path(str(try_to_load_from_cache(model, "config.json"))).parent
        if any(folder.glob("chat_template.*")):
            return True
        return bool(json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template"))
    except (OSError, ValueError):
        return False
