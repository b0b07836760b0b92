"""One name for each tensor of a model with a vision tower, whichever release of transformers saved it."""

import re

_HEAD = re.compile(r"(model\.)?language_model\.(?=lm_head\.)")
_LANGUAGE = re.compile(r"((model\.)?language_model|model\.text_model)\.(model\.)?")
_TOWER = re.compile(r"(model\.)?vision_tower\.(vision_model\.)?")


def usual_name(name: str) -> str:
    """The language model's tensors are named as if it stood alone, and the tower's as CLIP's are."""
    for prefix, usual in ((_HEAD, ""), (_LANGUAGE, "model."), (_TOWER, "vision_model.")):
        if found := prefix.match(name):
            return usual + name[found.end() :]
    return name
