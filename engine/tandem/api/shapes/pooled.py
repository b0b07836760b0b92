"""The answers of models that give one row for each input: embeddings, scores and classes."""

import base64
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.json import encode

from tandem.api.answer.choice import Choice
from tandem.api.schema.inputs import ClassifyRequest, EmbeddingRequest, RerankRequest
from tandem.api.shapes.base import Shape, new_id
from tandem.api.shapes.logprobs import raw
from tandem.protocol.options import Abilities

Rows = list[np.ndarray]


class PooledShape(Shape):
    heavy = True

    def __init__(self, model: str, choices: list[Choice], fields: Callable[[Rows], dict[str, Any]]) -> None:
        super().__init__(new_id("pool-"), choices)
        self._model, self._fields = model, fields

    def rows(self) -> Rows:
        results = [choice.stream.results for choice in self.choices]
        return [np.frombuffer(result.pooled[0], "<f4") for result in results if result]

    def whole(self) -> bytes:
        tokens = self.usage()["prompt_tokens"]
        head = {"id": self.id, "object": "list", "created": int(time.time()), "model": self._model}
        return encode(
            head | self._fields(self.rows()) | {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        )


class LogitsShape(PooledShape):
    """SGLang's answer to /classify: the logits, which it calls an embedding."""

    def __init__(self, choices: list[Choice], listed: bool) -> None:
        super().__init__("", choices, lambda rows: {})
        self._listed = listed

    def whole(self) -> bytes:
        answers = [
            {
                "embedding": row.tolist(),
                "meta_info": {"id": self.id, "prompt_tokens": choice.stream.prompt_len},
            }
            for choice, row in zip(self.choices, self.rows(), strict=True)
        ]
        return encode(answers if self._listed else answers[0])


def embeddings(request: EmbeddingRequest, rows: Rows) -> dict[str, Any]:
    def embedding(row: np.ndarray) -> Any:
        if request.dimensions:
            was_unit = abs(np.linalg.norm(row) - 1) < 0.01
            row = _unit(row[: request.dimensions]) if was_unit else row[: request.dimensions]
        if request.encoding_format == "base64":
            return base64.b64encode(row.astype("<f4").tobytes()).decode()
        return raw(row.tolist())

    return {
        "data": [
            {"object": "embedding", "index": at, "embedding": embedding(row)} for at, row in enumerate(rows)
        ]
    }


def classes(request: ClassifyRequest, abilities: Abilities, rows: Rows) -> dict[str, Any]:
    def entry(row: np.ndarray) -> dict[str, Any]:
        scores = _scores(row, abilities) if request.use_activation else row
        label = abilities.labels[int(row.argmax())]
        return {"label": label, "probs": scores.tolist(), "logits": row.tolist(), "num_classes": len(row)}

    return {"data": [{"index": at} | entry(row) for at, row in enumerate(rows)]}


def ranking(request: RerankRequest, texts: list[str], abilities: Abilities, rows: Rows) -> dict[str, Any]:
    """With an embedding model, the first row is the query's and a score is a cosine."""
    if abilities.task == "embed":
        scores = [float(_unit(rows[0]) @ _unit(row)) for row in rows[1:]]
    else:
        scores = [float(_scores(row, abilities)[0]) for row in rows]
    best = sorted(range(len(texts)), key=lambda at: -scores[at])[: min(request.top_n, len(texts)) or None]
    return {
        "results": [
            {"index": at, "relevance_score": scores[at]}
            | ({"document": {"text": texts[at]}} if request.return_documents else {})
            for at in best
        ]
    }


def _unit(row: np.ndarray) -> np.ndarray:
    return row / max(float(np.linalg.norm(row)), 1e-12)


def _scores(logits: np.ndarray, abilities: Abilities) -> np.ndarray:
    if abilities.activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    if abilities.activation == "softmax":
        return np.exp(logits - np.logaddexp.reduce(logits))
    return logits
