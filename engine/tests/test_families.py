"""Models with experts, and the relatives of Llama, equal transformers."""

import pytest
from transformers import AutoTokenizer

from tandem.bench.accuracy import compare
from tandem.config.engine import EngineSettings
from tandem.runner.build import load_runner
from tandem.weights.source import model_folder
from test_gpu_engine import random_prompts
from tiny_models import MIXTURES, RELATIVES, tiny_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def errors_of(folder, prompts, outputs, **settings):
    settings = EngineSettings(dtype="float32", kv_tokens=1024, step_tokens=48, max_running=4, **settings)
    return compare(load_runner(str(folder), settings, lambda _: None), folder, prompts, outputs)


@pytest.mark.parametrize("family", MIXTURES | RELATIVES)
def test_logits_equal_transformers_batched_and_chunked(family):
    """On a GPU, this runs the fused kernels under graphs."""
    errors = errors_of(tiny_model(family), random_prompts([2, 37, 100]), [14, 4, 6])
    assert errors.acceptable, str(errors)


def test_real_granite_equals_transformers():
    folder = model_folder(GRANITE, weights=True)
    prompt = AutoTokenizer.from_pretrained(folder).encode("The capital of France is")
    errors = errors_of(folder, [prompt], [4])
    assert errors.acceptable, str(errors)
