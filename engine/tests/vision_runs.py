"""Requests with pictures, prepared in this process, and transformers as their reference.

The reference has its pixels from transformers' own processor, as floats.
"""

import functools
from dataclasses import dataclass

import pytest
import torch
import transformers
from msgspec.structs import replace
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from option_runs import Ask, Runners
from tandem.api.media.families import processor_template, words_of
from tandem.api.media.pool import Job
from tandem.api.media.processors import load_processor
from tandem.api.schema.chat import ChatRequest, links_of
from tandem.api.template import Template
from tandem.api.tokenizer import Tokenizer
from tandem.config.router import RouterSettings
from tandem.protocol.options import Options, read_logprobs
from vision_models import asking, tiny_vision_model

NEW = 6


@dataclass
class Shown(Ask):
    media: tuple = ()

    def submit(self, id):
        return replace(super().submit(id), media=self.media)


class Case:
    """One model, with the router's part done in this process."""

    def __init__(self, folder, device="cpu", **settings):
        self.folder, self.runners = folder, Runners(folder, device, **settings)
        self.sight = self.runners().capacity.abilities.sight
        self.tokenizer, self.processor = Tokenizer(folder), load_processor(folder)
        self.tokenizer.auto.chat_template = processor_template(folder) or self.tokenizer.auto.chat_template
        self.template = Template(self.tokenizer, RouterSettings(), words_of(folder))
        self.theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.their_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        self.family = self.theirs.config.model_type

    def ask(self, *content, detail="auto", new=NEW):
        request, placer = ChatRequest(messages=asking(*content, detail=detail)), self.template.placer
        links, text = links_of(request.messages), self.template.render(request.messages, request)
        alone = sum(link.kind == "image" for link in links) == 1
        jobs = [Job(self.sight, True, link.kind == "video", link.low, alone, 500) for link in links]
        loaded = [
            self.processor.process(job, link.url.encode()) for job, link in zip(jobs, links, strict=True)
        ]
        encode = functools.partial(
            self.tokenizer.encode, add_special_tokens=placer.lacks_start(text), limit=9999
        )
        ids, media = placer.place(text, links, loaded, self.sight, encode)
        return Shown(ids, new, Options(logprobs=0), media=media)

    def check(self, ask, *pictures, **options):
        best = self.their_logprobs(ask, *pictures, **options).max(-1)
        assert ask.output == best.indices.tolist()
        assert logprobs(ask) == pytest.approx(best.values.tolist(), abs=2e-4)

    def their_logprobs(self, ask, *pictures, film=None, **options):
        """[output tokens, vocabulary], from one pass over the prompt and our answer."""
        config, ids = self.theirs.config, torch.tensor([ask.prompt + ask.output[:-1]])
        inputs = (
            dict(self.their_processor([list(pictures)], return_tensors="pt", **options)) if pictures else {}
        )
        inputs.pop("num_crops", None)
        kinds = (ids == config.image_token_id).int()
        if self.family.startswith("qwen"):
            inputs["mm_token_type_ids"] = kinds + 2 * (ids == config.video_token_id)
        elif self.family == "gemma3":
            inputs["token_type_ids"] = kinds
        inputs = (
            transformers.BatchFeature(inputs | {"input_ids": ids})
            .to(self.theirs.device)
            .to(self.theirs.dtype)
        )
        with torch.no_grad():
            logits = self.theirs(**inputs, **film or {}, logits_to_keep=len(ask.output)).logits
        return logits[0, -len(ask.output) :].float().log_softmax(-1)


def logprobs(ask):
    return [read_logprobs(row).logprob for row in ask.results.logprobs]


def encoded_tokens(runner):
    return runner.residence.encoded.tokens


@functools.cache
def case_of(family, device="cpu"):
    return Case(tiny_vision_model(family), device)


def assert_same(asks, others):
    for ask, other in zip(asks, others, strict=True):
        assert ask.output == other.output
        assert logprobs(ask) == pytest.approx(logprobs(other), abs=2e-4)
