"""Each role is killed, frozen and terminated with a request in each state, on real processes in fp32.

`pytest -s` prints the pause that each client sees.
"""

import signal
import time
from itertools import pairwise

import pytest

from fake_runner import prompt_of
from rig import FAULTS, Listener, run_rig
from service import wait_until
from tiny_models import tiny_model

STEP = 64
LENGTHS = {"decode": 50, "transfer": 300, "prefill": 3 * STEP, "queued": 40}
SHARED = 288  # of the prompt that is in transfer, when a peer has its beginning
SAMPLING = {
    "greedy": {"temperature": 0},
    "sampled": {
        "temperature": 1.2,
        "seed": 7,
        "top_k": 50,
        "frequency_penalty": 1,
        "repetition_penalty": 1.3,
    },
}


def body(state, sampling):
    prompt = prompt_of(LENGTHS[state], vocab=500)
    return {"prompt": prompt, "max_tokens": 40, "ignore_eos": True} | SAMPLING[sampling]


@pytest.fixture(scope="module")
def rig():
    flags = ["--kv-tokens=2048", f"--step-tokens={STEP}", "--dtype=float32"]
    with run_rig(tiny_model(), 2, flags, ["--split=always"]) as rig:
        yield rig


@pytest.fixture(scope="module")
def undisturbed(rig):
    rig.restart("mixed", "mixed")
    texts = {(state, how): rig.complete(**body(state, how))[0] for state in LENGTHS for how in SAMPLING}
    assert len(set(texts.values())) == len(texts)
    return texts


def hold_a_split_service(rig, start):
    """One request in each state, with both workers stopped."""
    rig.restart("prefill", "decode")
    prefill, decode = rig.workers
    decode.brake.stop()
    decoding = start("decode")
    decode.brake.step(20)
    wait_until(lambda: len(decoding.pieces) > 1)

    decode.brake.holds_reads.value = True
    start("transfer")
    wait_until(lambda: decode.brake.reading.value)
    wait_until(lambda: rig.router.metric("running_requests") == 2, what="its first token")
    prefill.brake.stop()
    start("prefill")
    prefill.brake.step()
    start("queued")
    rig.wait_for(prefill, running=1, waiting=1)
    rig.wait_for(decode, running=1, waiting=3)


def hold_a_mixed_worker(rig, start):
    """The other worker has a prefix to fetch. As a prefill worker, it is otherwise left alone."""
    rig.restart("prefill", "mixed")
    peer, mixed = rig.workers
    for roles in (("mixed", "prefill"), ("prefill", "mixed")):
        for worker, role in zip(rig.workers, roles, strict=True):
            rig.admin(f"workers/{worker.name}/role", role=role).raise_for_status()
        if roles[0] == "mixed":
            rig.complete(prompt=body("transfer", "greedy")["prompt"][:SHARED], max_tokens=2)
            rig.wait_for(peer, indexed_pages=SHARED // 16)
    mixed.brake.stop()
    decoding = start("decode")
    mixed.brake.step(20)
    wait_until(lambda: len(decoding.pieces) > 1)

    mixed.brake.holds_reads.value = True
    start("transfer")
    rig.wait_for(mixed, waiting=1)
    mixed.brake.step()
    wait_until(lambda: mixed.brake.reading.value)
    start("prefill")
    rig.wait_for(mixed, running=1, waiting=2)
    mixed.brake.step()
    start("queued")
    rig.wait_for(mixed, running=2, waiting=2)


# A sampled stream needs all that a greedy one does to go on, and its seed and penalties besides.
@pytest.mark.parametrize(
    ("fault", "sampling"), [*((fault, "sampled") for fault in FAULTS), ("killed", "greedy")]
)
@pytest.mark.parametrize("role", ["prefill", "decode", "mixed"])
def test_streams_in_every_state_survive(rig, undisturbed, role, fault, sampling):
    clients = {}

    def start(state):
        clients[state] = Listener(rig.router, body(state, sampling))
        return clients[state]

    (hold_a_mixed_worker if role == "mixed" else hold_a_split_service)(rig, start)
    [victim] = [worker for worker in rig.workers if worker.role == role]
    [survivor] = [worker for worker in rig.workers if worker is not victim]
    fetched = rig.seen(survivor)["fetched_tokens"]
    assert all(client.is_alive() for client in clients.values())

    struck = time.monotonic()
    victim.signal(FAULTS[fault])
    survivor.brake.release()  # the victim's stays on, so a draining worker cannot just finish the streams
    assert {state: client.text() for state, client in clients.items()} == {
        state: undisturbed[state, sampling] for state in clients
    }
    # What a client had before the fault may still be on its way, so this takes the longest wait.
    pauses = {}
    for state, client in clients.items():
        times = [struck, *(at for at in client.times if at > struck)]
        pauses[state] = max(later - earlier for earlier, later in pairwise(times))
    print(f"\n{role} {fault}, {sampling}:", ", ".join(f"{k} {v:.2f} s" for k, v in pauses.items()))

    victim.brake.release()
    if fault == "terminated":
        victim.process.join(60)
        assert victim.process.exitcode == 0
        if role != "prefill":
            assert rig.seen(survivor)["fetched_tokens"] > fetched, "the pages were not handed over"
    elif fault == "frozen":
        victim.signal(signal.SIGCONT)
        rig.wait_for(victim, state="ready")
    rig.wait_until_idle()
