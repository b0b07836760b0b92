import os

import pytest

from tandem.config.engine import EngineSettings
from tandem_operator.local import hardware
from tandem_operator.local.hardware import environment, find_gpus, share_out, visible_gpus

AUTO, CPU = EngineSettings(gpu_memory_fraction=0.9), EngineSettings(device="cpu")


def test_workers_spread_over_gpus_and_see_their_peers():
    shares = share_out([AUTO] * 3, ["4", "2", "7", "5"], cores=8)
    assert [share.env["CUDA_VISIBLE_DEVICES"] for share in shares] == ["4,2,7", "2,4,7", "7,4,2"]
    assert {(share.transport, share.engine.gpu_memory_fraction) for share in shares} == {("ipc", 0.9)}


def test_workers_that_share_a_gpu_divide_its_memory():
    shares = share_out([AUTO] * 3, ["0", "1"], cores=8)
    assert [share.env["CUDA_VISIBLE_DEVICES"][0] for share in shares] == ["0", "1", "0"]
    assert [share.engine.gpu_memory_fraction for share in shares] == [0.45, 0.9, 0.45]


@pytest.mark.parametrize(("workers", "cores", "threads"), [(1, 8, "8"), (3, 8, "2"), (3, 2, "1")])
def test_cpu_workers_divide_the_cores(workers, cores, threads):
    shares = share_out([AUTO] * workers, [], cores)
    assert [(share.transport, share.env) for share in shares] == [
        ("tcp", {"OMP_NUM_THREADS": threads})
    ] * workers


def test_a_cpu_worker_takes_no_gpu_and_keeps_its_peers_on_tcp():
    on_cpu, on_gpu = share_out([CPU, AUTO], ["0"], cores=4)
    assert "CUDA_VISIBLE_DEVICES" not in on_cpu.env
    assert on_gpu.engine.gpu_memory_fraction == 0.9
    assert on_cpu.transport == on_gpu.transport == "tcp"


def test_the_users_thread_settings_stand_but_the_gpu_order_is_ours():
    (on_cpu,) = share_out([CPU], [], cores=8)
    assert environment(on_cpu, {}) == {"OMP_NUM_THREADS": "8", "OMP_WAIT_POLICY": "PASSIVE"}
    assert environment(on_cpu, {"OMP_NUM_THREADS": "3"})["OMP_NUM_THREADS"] == "3"
    _, second = share_out([AUTO] * 2, ["0", "1"], cores=8)
    assert environment(second, {"CUDA_VISIBLE_DEVICES": "0,1"})["CUDA_VISIBLE_DEVICES"] == "1,0"


@pytest.mark.parametrize(
    ("installed", "setting", "gpus"),
    [
        (2, None, ["0", "1"]),
        (4, "3, 1", ["3", "1"]),
        (4, "", []),
        (4, "-1", []),
        (4, "0,9,1", ["0"]),
        (2, "GPU-8932f937,1", ["GPU-8932f937", "1"]),
        (0, "0,GPU-8932f937", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(installed, setting, gpus):
    assert visible_gpus(installed, setting) == gpus


@pytest.mark.parametrize(("torch", "gpus"), [("2.11.0+cu130", ["0", "1"]), ("2.13.0+cpu", [])])
def test_gpus_come_from_nvidia_smi_if_torch_can_use_them(tmp_path, monkeypatch, torch, gpus):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: H100 (UUID: GPU-a)'; echo 'GPU 1: H100 (UUID: GPU-b)'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware.metadata, "version", lambda _: torch)
    assert find_gpus() == gpus
    os.remove(program)
    assert find_gpus() == []
