"""Runs a test on several ranks, and counts how often it quantizes weights."""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from ragtile import _native
from torch.distributed.device_mesh import init_device_mesh

# Ranks are forked from a process that has imported these, which saves each of them seconds.
PRELOADED = [
    "ragtile",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
]


@contextlib.contextmanager
def joined(backend, rank, ranks, folder):
    store = dist.FileStore(f"{folder}/store", ranks)
    timeout = datetime.timedelta(seconds=120)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    variables |= {"MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": str(ranks)}
    with mock.patch.dict(os.environ, variables):
        dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timeout)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _run_rank(rank, ranks, folder, function, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with joined("gloo", rank, ranks, folder):
        torch.save(function(*arguments), f"{folder}/{rank}.pt")
        dist.barrier()


def on_ranks(ranks, function, *arguments):
    """Each rank's result, over gloo."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    no_gpu = mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="")
    with no_gpu, tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_rank, (ranks, folder, function, arguments), ranks, start_method="forkserver"
        )
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(ranks)]


@contextlib.contextmanager
def one_rank(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as folder, joined(backend, 0, 1, folder):
        yield


def world_mesh(device="cpu"):
    return init_device_mesh(torch.device(device).type, (dist.get_world_size(),))


def own_share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


@contextlib.contextmanager
def weight_quantizations():
    """A list that gains the shape of each stack of weights that is quantized."""
    shapes, original = [], _native.quantize_both_ways

    def counted(straight, transposed, x, offs):
        if x.dim() == 3 and straight is not None:
            shapes.append(list(x.shape))
        return original(straight, transposed, x, offs)

    with mock.patch.object(_native, "quantize_both_ways", counted):
        yield shapes
