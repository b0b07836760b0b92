"""How models mark the reasoning that comes before an answer."""

from typing import NamedTuple


class Reasoning(NamedTuple):
    start: str
    end: str
    open: bool = False  # the prompt has written `start` already
    channels: bool = False  # the whole answer is in harmony's messages; `open` then means the final one


MARKS = {"think": Reasoning("<think>", "</think>"), "mistral": Reasoning("[THINK]", "[/THINK]")}
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|>", channels=True)


def reasoning_marks(name: str, template: str) -> Reasoning | None:
    """The named marks, or with "auto" those that the template knows."""
    if name == "auto":
        return next(
            (marks for marks in MARKS.values() if marks.start in template or marks.end in template), None
        )
    return MARKS.get(name)


def reasoning_after(marks: Reasoning | None, prompt: str, continued: str | None) -> Reasoning | None:
    """The reasoning that may follow a prompt. `continued` is the start of the answer, if it has that."""
    if marks is None:
        return None
    if marks.channels:
        return marks._replace(open=continued is not None)
    if continued:
        return (
            marks._replace(open=True) if continued.rfind(marks.start) > continued.rfind(marks.end) else None
        )
    tail = prompt[-64:].rstrip()
    return None if tail.endswith(marks.end) else marks._replace(open=tail.endswith(marks.start))
