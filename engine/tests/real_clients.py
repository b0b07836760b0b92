"""guidellm, lm-eval and schemathesis against a live service. `make clients` installs them and runs this.

They are too large for every test run, so pytest collects this file only when it is named.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from service import serve
from tiny_models import SMOL, tiny_model

PROGRAMS = Path(os.environ.get("CLIENTS", ".venv/clients"), "bin").absolute()
CPU = ["--device=cpu", "--dtype=float32", "--max-model-len=1024"]
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Iceland": "Reykjavík",
    "Australia": "Canberra", "Mongolia": "Ulaanbaatar", "Bhutan": "Thimphu", "Palau": "Ngerulmud",
    "Togo": "Lomé",
}  # fmt: skip


def run(program, *arguments, folder):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    subprocess.run([PROGRAMS / program, *arguments], cwd=folder, env=env, check=True)


@pytest.fixture(scope="module")
def smol():
    with serve(SMOL, *CPU, "--prefill=1", "--decode=1", "--split=always") as service:
        yield service


def test_guidellm_completes_every_request(smol, tmp_path):
    run(
        "guidellm", "run", f"--backend=kind=openai_http,target={smol.url}",
        "--profile=kind=concurrent,streams=4", "--constraint=kind=max_requests,count=12",
        "--data=kind=synthetic_text,prompt_tokens=64,output_tokens=8",
        "--disable-progress", folder=tmp_path,
    )  # fmt: skip
    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (12, [])
    assert {request["output_tokens"] for request in requests["successful"]} == {8}


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "city": city, "choices": [cities[at - 1], city, cities[at - 2]]}
        for at, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 1}
    write = {
        "output_type": "generate_until",
        "doc_to_target": " {{city}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False, "temperature": 0},
    }
    for name, task, metric in (("choose", choose, "acc"), ("write", write, "exact_match")):
        task |= {
            "task": name,
            "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task))


@pytest.mark.timeout(900)
def test_lm_eval_scores_as_with_its_transformers_backend(smol, tmp_path):
    def evaluate(backend, arguments):
        run(
            "lm_eval", f"--model={backend}", f"--model_args={arguments}", "--tasks=choose,write",
            "--device=cpu", "--batch_size=4", f"--include_path={tmp_path}", f"--output_path={backend}",
            "--log_samples", folder=tmp_path,
        )  # fmt: skip

        def read(pattern):
            return next((tmp_path / backend).rglob(pattern)).read_text()

        samples = {
            task: [json.loads(line)["filtered_resps"] for line in read(f"samples_{task}*").splitlines()]
            for task in ("choose", "write")
        }
        return json.loads(read("results*"))["results"], samples

    write_tasks(tmp_path)
    scores, ours = evaluate("local-completions", f"model={SMOL},base_url={smol.url}/v1/completions")
    expected, theirs = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert scores == expected and scores["choose"]["acc,none"] > 0
    assert ours["write"] == theirs["write"]
    for one, other in zip(ours["choose"], theirs["choose"], strict=True):
        assert [float(logprob) for logprob, _ in one] == pytest.approx([float(p) for p, _ in other], abs=1e-3)
        assert [greedy for _, greedy in one] == [greedy for _, greedy in other]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("model", "paths"),
    [
        (None, "."),
        ("sentence-transformers/all-MiniLM-L6-v2", "embeddings|rerank"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "classify|rerank"),
    ],
    ids=["generates", "embeds", "classifies"],
)
def test_schemathesis_finds_no_server_error(tmp_path, model, paths):
    if not model:  # answers that are short by default leave the time to the fuzzer
        model = shutil.copytree(tiny_model(), tmp_path / "model")
        (model / "generation_config.json").write_text('{"max_new_tokens": 2}')
    with serve(model, *CPU[:2], "--max-model-len=128") as service:
        # A name that the fuzzer makes up would end nearly every request at the first check.
        described = service.get("/openapi.json").json()
        for schema in described["components"]["schemas"].values():
            schema["properties"].pop("model", None)
        (tmp_path / "openapi.json").write_text(json.dumps(described))
        run(
            "schemathesis", "run", "openapi.json", f"--url={service.url}", "--checks=not_a_server_error",
            f"--include-path-regex={paths}", "--max-examples=25", "--seed=1", "--phases=coverage,fuzzing",
            "--suppress-health-check=all", "--request-timeout=120", folder=tmp_path,
        )  # fmt: skip
        assert "Traceback" not in service.log()
        metrics = service.metrics()
        assert metrics.total("tandem_router_requests_total", status="200") > 0
        assert metrics.total("tandem_router_recoveries_total", cause="died") == 0
