"""CLIP, which gives a text or a picture one vector, in a space that the two share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tandem.layers.parts import Parts
from tandem.models.vision.base import Dense, LayerNorm, upload
from tandem.models.vision.vit import Block, Vit
from tandem.protocol.media import Pixels, Sight

OLD_END = 2  # what early configs say. Their real end token is the last of the vocabulary.


class Clip:
    def __init__(self, config: Any, parts: Parts) -> None:
        text, at = config.text_config, "text_model"
        self.vocab_size, self.width, self._end = text.vocab_size, config.projection_dim, text.eos_token_id
        sizes = {"token": text.vocab_size, "position": text.max_position_embeddings}
        self._words, self._places = (
            parts.tensor(f"{at}.embeddings.{name}_embedding.weight", size, text.hidden_size)
            for name, size in sizes.items()
        )
        self._blocks = [Block(text, f"{at}.encoder.layers.{i}", parts) for i in range(text.num_hidden_layers)]
        self._norm = LayerNorm(parts, f"{at}.final_layer_norm", text.hidden_size, text.layer_norm_eps)
        self._of_text = Dense(parts, "text_projection", text.hidden_size, self.width, bias=False)
        self._vit = Vit(config.vision_config, parts)
        self._of_tile = Dense(parts, "visual_projection", config.vision_config.hidden_size, self.width, False)
        self.sight = Sight(self._vit.side, 1)

    def encode(self, inputs: Sequence[np.ndarray | Pixels]) -> Tensor:
        """Each is token ids or a picture. Returns [inputs, width]."""
        texts = [given for given in inputs if not isinstance(given, Pixels)]
        pictures = [given for given in inputs if isinstance(given, Pixels)]
        vectors = [self._texts(texts)] if texts else []
        if pictures:
            vectors.append(self._vit(pictures, lambda x: self._of_tile(x[:, 0])))
        order = np.argsort([isinstance(given, Pixels) for given in inputs], kind="stable")
        return torch.cat(vectors)[upload(np.argsort(order), self._words.device)]

    def _texts(self, texts: list[np.ndarray]) -> Tensor:
        """Attention is causal, so padding after a text does not reach its end token."""
        ids = np.zeros((len(texts), max(map(len, texts))), np.int64)
        for row, text in zip(ids, texts, strict=True):
            row[: len(text)] = text
        ends = [(text if self._end == OLD_END else text == self._end).argmax() for text in texts]
        x = torch.embedding(self._words, upload(ids, self._words.device)) + self._places[: ids.shape[1]]
        for block in self._blocks:
            x = block(x, causal=True)
        lasts = upload(np.arange(len(texts)) * ids.shape[1] + ends, x.device)
        return self._of_text(self._norm(x.flatten(0, 1)[lasts]))
