"""torchtitan assumes an accelerator. This gives it a CPU, and the kernels that it lacks there."""

import functools
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.models.common.attention import attention
from torchtitan.tools import utils


class _Cpu:
    def __getattr__(self, name):
        return getattr(torch.cpu, name)

    def current_device(self):
        return 0

    def get_device_name(self, device):
        return "CPU"

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=1 << 30)

    def memory_stats(self, device):
        return {}

    def reset_peak_memory_stats(self):
        return None

    def empty_cache(self):
        return None


def _attention(q, k, v, starts, *_, scale, **__):
    positions = torch.arange(len(q))
    documents = torch.bucketize(positions, starts, right=True)
    allowed = (documents[:, None] == documents) & (positions[:, None] >= positions)
    heads = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(
        *heads, allowed, scale=scale, enable_gqa=True
    ).transpose(0, 1)


def _mm(a, b, dtype):
    return a.to(dtype) @ b.to(dtype)


def _addmm(start, a, b, dtype, *, out):
    return torch.add(start, _mm(a, b, dtype), out=out)


def _all_to_all(outputs, inputs, group):
    """gloo takes lists only if their tensors have one size."""
    sizes, received = [len(each) for each in outputs], torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), sizes, list(map(len, inputs)), group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


def _set_divide_factor(module, factor, stock=FSDPModule.set_gradient_divide_factor):
    stock(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it reduces.


@functools.cache
def install():
    torch.library.impl("aten::mm.dtype", "cpu", _mm)
    torch.library.impl("aten::addmm.dtype_out", "cpu", _addmm)
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan") and {"device_type", "device_module"} & vars(module).keys():
            module.device_type, module.device_module = "cpu", _Cpu()
    utils.get_local_device = lambda: torch.device("cpu")
    dist.all_to_all = _all_to_all
    attention.varlen_attn = _attention
    FSDPModule.set_gradient_divide_factor = _set_divide_factor
