"""What each family of models writes in a prompt for a picture or a video.

A chat template leaves a mark for each. The mark gives way to the family's own text, which has one slot for
each piece of pixels, and a slot becomes as many tokens as its piece has.
"""

from pathlib import Path
from typing import NamedTuple

from tandem.weights.source import read_json


class Words(NamedTuple):
    mark: str
    slot: str
    around: str = "{}"  # a piece's slot


_PLAIN = Words("<image>", "<image>")
_QWEN = {kind: Words(f"<|{kind}_pad|>", f"<|{kind}_pad|>") for kind in ("image", "video")}

# By config.json's model type. Where there are no words for a video, its frames go as so many pictures.
WORDS: dict[str, dict[str, Words]] = {
    "idefics3": {"image": _PLAIN},
    "smolvlm": {"image": _PLAIN},
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "llava": {"image": _PLAIN},
    "llava_next": {"image": _PLAIN},
    "llava_onevision": {"image": _PLAIN, "video": Words("<video>", "<video>")},
    "gemma3": {
        "image": Words("<start_of_image>", "<image_soft_token>", "\n\n<start_of_image>{}<end_of_image>\n\n")
    },
    "clip": {"image": Words("", "")},  # a picture is a whole input, with no text
}


def words_of(folder: Path) -> dict[str, Words] | None:
    """None for a model that takes no pictures."""
    return WORDS.get(str(read_json(folder / "config.json").get("model_type")))


def processor_template(folder: Path) -> str | None:
    """Older checkpoints keep the chat template that knows pictures in a file that no tokenizer reads."""
    file = folder / "chat_template.json"
    if not file.is_file() or (folder / "chat_template.jinja").is_file():
        return None
    template = read_json(file).get("chat_template")
    return template if isinstance(template, str) else None
