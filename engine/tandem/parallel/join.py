"""Gives a rank its device and its groups in torch.distributed."""

import os
from datetime import timedelta
from ipaddress import ip_address

import torch
import torch.distributed as dist

from tandem.config.engine import EngineSettings
from tandem.config.errors import SetupError
from tandem.parallel.crew import Crew
from tandem.parallel.ranks import Ranks, make_ranks

# Ranks wait for each other's downloads and compilers. It is the crew that notices one that is gone.
PATIENCE = timedelta(hours=6)


def join(crew: Crew, host: str, cuda: bool, settings: EngineSettings) -> Ranks:
    """Every rank calls it, once the crew has met. Rank 0 is at `host`."""
    assert crew.roster
    here = crew.sharding.ranks // crew.nodes
    if _is_loopback(host):
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    if cuda:
        _take_gpu(crew.rank, here, settings)
        # One rank may replay a graph while another runs op by op, and NCCL wants all or none to register.
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // here))
    store = dist.TCPStore(
        host,
        crew.roster.store_port,
        is_master=crew.store is not None,
        timeout=PATIENCE,
        master_listen_fd=crew.store.detach() if crew.store else None,
    )
    dist.init_process_group("gloo", None, PATIENCE, crew.sharding.ranks, crew.rank, store)
    return make_ranks(crew.sharding, crew.rank, "nccl" if cuda else "gloo", PATIENCE)


def _take_gpu(rank: int, here: int, settings: EngineSettings) -> None:
    gpus = torch.cuda.device_count()
    if here > gpus:
        each = -(-here // gpus)
        if each * settings.gpu_memory_fraction > 1:
            raise SetupError(
                f"the worker has {here} ranks on this machine, and sees {gpus} GPUs: lower `engine.tp`, "
                f"`pp` or `dp`; or let ranks share a GPU, with `engine.gpuMemoryFraction: {0.94 / each:.2f}`"
            )
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks on one GPU of one host
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    torch.cuda.set_device(rank % here % gpus)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
