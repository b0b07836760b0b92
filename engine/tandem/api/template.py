"""From a conversation to a prompt's text, by the model's chat template or the deployer's.

A template is a program. It runs in Jinja's sandbox, and a request gives it only data. What a template would
skip without a word (tools, earlier calls) is written into the messages instead: see also `rewrites`.
"""

import inspect
import json
import re
from pathlib import Path
from typing import Any

from tandem.api import rewrites
from tandem.api.errors import ApiError, unsupported
from tandem.api.media.families import Words
from tandem.api.media.prompt import Placer
from tandem.api.parsers import harmony
from tandem.api.parsers.reasoning import HARMONY, reasoning_marks
from tandem.api.parsers.tool_formats import FORMATS, tool_format
from tandem.api.schema.chat import Function, Message, Templated, Tool
from tandem.api.tokenizer import Tokenizer
from tandem.config.errors import SetupError
from tandem.config.router import RouterSettings
from tandem.config.text_file import read_text

TOOLS_NOTE = "These tools can be called:\n{tools}\n\nTo call one, write:\n{example}"
BARE_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}
NULL_TEST = re.compile(r"""(content['"\]]*)(?= is (not )?none)""")


class Template:
    def __init__(
        self, tokenizer: Tokenizer, settings: RouterSettings, words: dict[str, Words] | None = None
    ) -> None:
        """`words` are those of a model that sees."""
        self._auto = tokenizer.auto
        self._custom = _custom_template(settings.chat_template) if settings.chat_template else None
        own = self._custom or self._auto.chat_template or ""
        self._source = source = "\n".join(own.values()) if isinstance(own, dict) else own
        self.placer = Placer(words, tokenizer, source) if words else None
        self._reserved = {
            "messages",
            "conversations",
            *inspect.signature(self._auto.apply_chat_template).parameters,
        }
        self._words = frozenset(re.findall(r"\w+", source))
        self._wants_null = bool(re.search(r"content\W* is none", source))
        self.reasoning = reasoning_marks(settings.reasoning_parser, source)
        known = tool_format(settings.tool_parser, source)
        self._harmony = (
            harmony.CHANNEL in source and settings.tool_parser == settings.reasoning_parser == "auto"
        )
        if self._harmony:
            self.reasoning, known = HARMONY, harmony.CALLS
        self.tool_format = known or FORMATS["hermes"]
        # A template that shows tools teaches a format too. If that is unknown, only a grammar gives calls.
        self.reads_free_calls = bool(known) or "tools" not in self._words
        self._fills_tools = False
        self._rewrites: list[rewrites.Rewrite] = []
        self._try_samples()

    def _try_samples(self) -> None:
        tools = [Tool(function=Function.model_validate({"name": "look"} | BARE_TOOL))]
        for sample, rewrite in rewrites.remedies(self.tool_format):
            offered = tools if sample[-1]["role"] == "tool" else None
            if not self._shows(sample, offered):
                self._rewrites.append(rewrite)
                if not self._shows(sample, offered):
                    self._rewrites.pop()
        hello = [{"role": "user", "content": "Hello"}]
        self._fills_tools = not self._shows(hello, [Tool(function=Function(name="look"))])

    def _shows(self, sample: rewrites.Chat, tools: list[Tool] | None) -> bool:
        try:
            text = self.render([Message.model_validate(one) for one in sample], Templated(tools=tools))
        except ApiError:
            return False
        return all(mark in text for mark in rewrites.MARK.findall(str(sample)))

    def render(self, messages: list[Message], given: Templated) -> str:
        """The text has the special tokens that the model wants: encode it without adding more.

        A model that sees is the exception, and its text has gaps: see `Placer`.
        """
        if not self._source:
            raise ApiError(
                "this model has no chat template: use /v1/completions, or set --chat-template", "messages"
            )
        if given.continue_final_message and given.add_generation_prompt:
            raise ApiError(
                "`continue_final_message` and `add_generation_prompt` exclude each other", "messages"
            )
        if given.documents and "documents" not in self._words:
            raise unsupported("this model's chat template does not read `documents`", "documents")
        tools = [tool.model_dump(exclude_none=True) for tool in given.tools or ()]
        if self._fills_tools:  # the template fails on a tool with no description, or no parameters
            tools = [tool | {"function": BARE_TOOL | tool["function"]} for tool in tools]
        if self._harmony:
            tools = list(map(harmony.tool_for_template, tools))
        options = {
            "chat_template": self._custom,
            "tools": tools if tools and "tools" in self._words else None,
            "documents": given.documents,
            "add_generation_prompt": given.add_generation_prompt is not False
            and not given.continue_final_message,
            "continue_final_message": given.continue_final_message,
        } | self._variables(given)
        # Most templates want a call's arguments as an object, and some as the text of one.
        problem = None
        for as_objects in (True, False) if any(message.tool_calls for message in messages) else (True,):
            chat = [self._plain(message, as_objects) for message in messages]
            if self._harmony:
                chat = harmony.for_template(chat)
            if tools and not options["tools"]:
                chat = self._with_tools(chat, tools)
            for rewrite in self._rewrites:
                chat = rewrite(chat)
            try:
                if self._wants_null:  # newer transformers drop a null, and the template then skips the calls
                    source = self._auto.get_chat_template(self._custom, options["tools"])
                    options["chat_template"] = NULL_TEST.sub(r"\1|default(none)", source)
                if self.placer:
                    return self.placer.render(self._auto.apply_chat_template, chat, options)
                return self._auto.apply_chat_template(chat, tokenize=False, **options)
            except Exception as error:  # a program may raise anything
                problem = problem or error
        raise ApiError(f"the model's chat template refused the messages: {problem!s:.500}", "messages")

    def _variables(self, given: Templated) -> dict[str, Any]:
        variables, effort = given.chat_template_kwargs or {}, given.reasoning_effort
        if taken := self._reserved.intersection(variables):
            raise ApiError(f"`chat_template_kwargs` cannot set `{min(taken)}`", "chat_template_kwargs")
        if effort and "reasoning_effort" in self._words:
            return {"reasoning_effort": effort} | variables
        if effort == "none" and "enable_thinking" in self._words:
            return {"enable_thinking": False} | variables
        if effort not in (None, "medium") and (effort != "none" or self.reasoning):
            raise unsupported(
                "this model's chat template cannot set that `reasoning_effort`", "reasoning_effort"
            )
        return variables

    def _plain(self, message: Message, as_objects: bool) -> dict[str, Any]:
        plain = message.model_dump(exclude_none=True)
        if message.role == "developer" and "developer" not in self._words:
            plain["role"] = "system"
        if not (calls := plain.pop("tool_calls", None)):
            return plain
        for function in (call["function"] for call in calls):
            function["arguments"] = rewrites.arguments_as(function["arguments"], as_objects)
        if "tool_calls" not in self._words:
            return rewrites.written(self.tool_format, plain | {"tool_calls": calls})
        return plain | {"tool_calls": calls, "content": message.content or (None if self._wants_null else "")}

    def _with_tools(self, chat: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        note = TOOLS_NOTE.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self.tool_format.write([("NAME", {"PARAMETER": "VALUE"})]),
        )
        if chat[0]["role"] == "system":
            return [chat[0] | {"content": f"{chat[0]['content']}\n\n{note}"}, *chat[1:]]
        return [{"role": "system", "content": note}, *chat]


def _custom_template(given: str) -> str:
    import jinja2
    from transformers.utils.chat_template_utils import render_jinja_template

    inline = "{{" in given or "{%" in given
    name, source = ("--chat-template", given) if inline else (given, read_text(Path(given)))
    if "messages" not in source:
        raise SetupError(f"{name} is no chat template: it never reads `messages`")
    try:
        render_jinja_template([], chat_template=source)
    except jinja2.TemplateSyntaxError as error:
        raise SetupError(f"{name}, line {error.lineno}: {error.message}") from None
    return source
