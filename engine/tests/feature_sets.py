"""Serves with a set of features, and compares the answer with that of a plain service.

That one has neither adapter nor quantisation: peft and compressed-tensors have put them into its weights.
Each of the other features must show that it took part.
"""

import contextlib
import json
import re
import signal
import tempfile
import threading
from functools import cache
from pathlib import Path

import httpx
import pytest

from draft_models import draft_always
from fake_runner import prompt_of
from fake_worker import run_router
from peft_adapters import save_adapter
from quantized_models import fp8_at_load, write_pair
from rank_processes import forks
from rig import Brake, Rig, Worker, run_braked
from service import Metrics, free_port, wait_until
from tiny_models import save_tokenizer, tiny_model

FEATURES = [
    *("speculation", "lora", "quantisation", "grammar", "logprobs"),
    *("split", "host tier", "tensor parallelism", "dp attention", "death"),
]
IN_WEIGHTS = frozenset(["lora", "quantisation"])
CHANGE_THE_ANSWER = IN_WEIGHTS | {"grammar", "logprobs"}
PROMPT, NEW = prompt_of(70, vocab=500), 48
WORDS = "( w[0-9]+){200}"  # half of the vocabulary, so a drafter that ignores it is often right
_folder = tempfile.TemporaryDirectory()


def _work(argv, brake):
    draft_always()
    run_braked(argv, brake)


class Ranked(Worker):
    """Each rank is a node, and all have one brake."""

    def start(self, role, ranks=1):
        self.role, self.brake, self.nodes = role, Brake(), []
        argv = [*self._argv, f"--role={role}", "--transport=tcp"]
        argv += [f"--nodes={ranks}", f"--leader=127.0.0.1:{free_port()}"] if ranks > 1 else []
        for node in range(ranks):
            own = [f"--node={node}", f"--port={free_port()}"] if node else []
            self.nodes.append(forks.Process(target=_work, args=(argv + own, self.brake), daemon=True))
            self.nodes[-1].start()
        self.process = self.nodes[0]

    def close(self):
        for node in self.nodes if self.process else ():
            node.kill()
            node.join()


@cache
def _adapter(model):
    """Its values are the same for all models of one shape."""
    kind = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "o_proj"]}
    return save_adapter(model, Path(tempfile.mkdtemp(dir=_folder.name)), **kind)


@cache
def _weights_with(features):
    model = tiny_model("mixtral")
    if "quantisation" in features:
        _, model = write_pair(model, Path(tempfile.mkdtemp(dir=_folder.name)), None, fp8_at_load)
    if "lora" in features:
        save_tokenizer(model := _adapter(model).merged)
    return model


@contextlib.contextmanager
def _serve(model, features):
    tp, dp = 1 + ("tensor parallelism" in features), 1 + ("dp attention" in features)
    flags = [
        "--kv-tokens=256",
        "--dtype=float32",
        f"--tp={tp}",
        f"--dp={dp}",
        f"--ep={tp * dp if dp > 1 else 1}",
    ]
    flags += [f"--host-cache-gb={0.01 if 'host tier' in features else 0}", "--max-running=4"]
    flags += ["--speculate=draft", f"--draft-model={model}"] * ("speculation" in features)
    flags += ["--quantization=fp8"] * ("quantisation" in features)
    flags += [f"--lora=tuned={_adapter(model).path}"] if "lora" in features else []
    roles = ["prefill", "decode"] if "split" in features else ["mixed"] * (1 + ("death" in features))
    workers = [Ranked(f"w{number}", model, flags) for number in range(len(roles))]
    with run_router(model, workers, "--split=always") as router:
        for worker, role in zip(workers, roles, strict=True):
            worker.start(role, tp * dp)
        wait_until(lambda: [w["state"] for w in router.workers().values()] == ["ready"] * dp * len(workers))
        yield Rig(router, workers)


class Answer(threading.Thread):
    def __init__(self, router, features):
        super().__init__(daemon=True)
        body = {"model": "tuned" if "lora" in features else "tiny", "prompt": PROMPT, "max_tokens": NEW}
        body |= {"seed": 1, "temperature": 0.5, "ignore_eos": True, "stream": True}
        body |= {"logprobs": 2} if "logprobs" in features else {}
        body |= {"regex": WORDS} if "grammar" in features else {}
        self._url, self._body, self.choices = f"{router.url}/v1/completions", body, []
        self.start()

    def run(self):
        with httpx.stream("POST", self._url, json=self._body, timeout=120, trust_env=False) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    self.choices += json.loads(line.removeprefix("data: "))["choices"]

    def whole(self):
        """The text, and its logprobs."""
        self.join()
        assert self.choices[-1]["finish_reason"] == "length"
        scores = [choice["logprobs"]["token_logprobs"] for choice in self.choices if choice.get("logprobs")]
        return "".join(choice["text"] for choice in self.choices), [
            score for some in scores for score in some
        ]


@cache
def _plain_answer(features):
    with _serve(_weights_with(features & IN_WEIGHTS), features - IN_WEIGHTS) as rig:
        text, scores = Answer(rig.router, features - IN_WEIGHTS).whole()
    assert len(scores) == NEW * ("logprobs" in features)
    assert bool(re.fullmatch(r"( w\d+)+( w?)?", text)) == ("grammar" in features)
    return text, pytest.approx(scores, abs=2e-4)


def _total(rig, field):
    return sum(worker[field] for worker in rig.router.workers().values())


def _accepted_drafts(rig):
    scrapes = (
        httpx.get(f"http://{w['address']}/metrics", trust_env=False) for w in rig.router.workers().values()
    )
    return sum(Metrics(scrape.text)["tandem_worker_accepted_draft_tokens_total"] for scrape in scrapes)


def _answer_across_a_death(rig, features):
    for worker in rig.workers:
        worker.brake.last_step.value = worker.brake.steps.value + 5
    answer = Answer(rig.router, features)

    def streaming():
        shown = rig.router.workers().items()
        return len(answer.choices) > 1 and [
            name for name, w in shown if w["running"] and w["role"] != "prefill"
        ]

    [name] = wait_until(streaming)
    for worker in rig.workers:
        if name.startswith(worker.name):
            worker.signal(signal.SIGKILL)
        else:
            worker.brake.release()
    return answer.whole()


def check(*features):
    assert set(features) <= set(FEATURES)
    expected = _plain_answer(CHANGE_THE_ANSWER.intersection(features))
    with _serve(tiny_model("mixtral"), features) as rig:
        assert Answer(rig.router, features).whole() == expected
        if "speculation" in features:
            assert _accepted_drafts(rig) > 0
        if "split" in features:
            assert _total(rig, "fetched_tokens") >= len(PROMPT)
        for attempt in range(8 * ("host tier" in features)):  # until every cache that had it was flooded
            flood = [prompt_of(250, 8 * attempt + seed, 500) for seed in range(8)]
            rig.router.http.post(
                "/v1/completions", json={"prompt": flood, "max_tokens": 2}
            ).raise_for_status()
            assert Answer(rig.router, features).whole() == expected
            if _total(rig, "host_hit_tokens"):
                break
        assert bool(_total(rig, "host_hit_tokens")) == ("host tier" in features)
        if "death" in features:
            rig.wait_until_idle()
            assert _answer_across_a_death(rig, features) == expected
