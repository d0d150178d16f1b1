"""INT4 with random codes, its values by definition, and how each writer stores it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from checkpoints import stored, write_model

GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:4.2.5"]}}
# For each writer: its marker, the order of its tensors, and how it stores zero points.
WRITERS = {
    "compressed-tensors": ({"quant_method": "compressed-tensors"}, "rows", "as is"),
    "awq": ({"quant_method": "awq", "version": "gemm"}, "awq", "as is"),
    "autogptq": ({"quant_method": "gptq"}, "gptq", "wrapped"),
    "gptqmodel": ({"quant_method": "gptq", **GPTQMODEL}, "gptq", "borrowed"),
    "gptq_v2": ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, "gptq", "as is"),
    **{
        packing: ({"quant_method": "auto-round", "packing_format": packing}, order, zeros)
        for packing, order, zeros in [
            ("auto_round", "gptq", "as is"),
            ("auto_round:gptqmodel", "gptq", "as is"),
            ("auto_round:auto_gptq", "gptq", "borrowed"),
            ("auto_round:auto_awq", "awq", "as is"),
        ]
    },
}


class Int4(NamedTuple):
    codes: torch.Tensor  # [..., N, K]
    scales: torch.Tensor  # [..., N, groups]
    zeros: torch.Tensor
    index: torch.Tensor  # each column's group

    @property
    def values(self):
        return (self.codes - self.zeros[..., self.index]) * self.scales.float()[..., self.index]


def random_int4(shape, size=32, symmetric=False, dtype=torch.float16, scale=1.0):
    index = torch.arange(shape[-1]) // (shape[-1] if size == -1 else size)
    grid = (*shape[:-1], int(index[-1]) + 1)
    scales = (torch.rand(grid) + 0.1) * (torch.randint(2, grid) * 2 - 1) * scale
    zeros = torch.full(grid, 8) if symmetric else torch.randint(16, grid)
    return Int4(torch.randint(16, shape), scales.to(dtype), zeros, index)


def words(values, order=range(8)):
    """Packs the last dimension. It adds, so a value of -1 borrows from the next."""
    values = np.asarray(values, np.int64)
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % 8)])
    total = sum(values[..., column::8] << 4 * place for place, column in enumerate(order))
    return torch.from_numpy(np.ascontiguousarray(total).astype(np.uint32).view(np.int32))


def tensors_of(writer, layer, q):
    _, order, zeros_are = WRITERS[writer]
    if order == "rows":
        parts = {"packed": words(q.codes), "scale": q.scales, "shape": torch.tensor(q.codes.shape)}
        if (q.zeros != 8).any():
            parts["zero_point"] = words(q.zeros.mT).mT
        return {f"{layer}.weight_{name}": part for name, part in parts.items()}
    zeros = {"as is": q.zeros, "wrapped": (q.zeros - 1) % 16, "borrowed": q.zeros - 1}[zeros_are]
    if order == "awq":
        columns = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": words(q.codes.mT, columns), "qzeros": words(zeros.mT, columns)}
    else:
        parts = {"qweight": words(q.codes).mT, "qzeros": words(zeros.mT)}
        if not writer.startswith("auto_round"):
            parts["g_idx"] = q.index.int()
    return {f"{layer}.{name}": part for name, part in (parts | {"scales": q.scales.mT}).items()}


def int4_group(size=32, symmetric=False, targets=("Linear",), **weights):
    """One of compressed-tensors' `config_groups`."""
    strategy = {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    weights = {"type": "int", "num_bits": 4, "symmetric": symmetric} | strategy | weights
    return {"targets": list(targets), "weights": weights}


def marker_of(writer, size=32, symmetric=False):
    own = WRITERS[writer][0]
    if writer == "compressed-tensors":
        groups = {"group_0": int4_group(size, symmetric)}
        return own | {"format": "pack-quantized", "config_groups": groups}
    symmetry = {"zero_point": not symmetric} if writer == "awq" else {"sym": symmetric}
    return own | {"bits": 4, "group_size": size} | symmetry


def write_int4_model(folder, model, writer, size=32, symmetric=False, only="_proj"):
    """Gives a transformers model random INT4 projections, in three shards that cut across layers.

    Returns the same model with their values, loaded by transformers alone.
    """
    model.save_pretrained(folder / "plain")
    plain, packed = stored(folder / "plain"), {}
    for name, tensor in plain.items():
        if only in name and name.endswith(".weight") and tensor.dim() == 2:
            q = random_int4(tensor.shape, size, symmetric, scale=0.1 / math.sqrt(tensor.shape[1]))
            packed |= tensors_of(writer, name.removesuffix(".weight"), q)
            plain[name] = q.values
        else:
            packed[name] = tensor
    config, names = model.config.to_dict(), list(packed)
    shards = ({name: packed[name] for name in names[start::3]} for start in range(3))
    marker = {"quantization_config": marker_of(writer, size, symmetric)}
    write_model(folder / "int4", *shards, config=config | marker)
    write_model(folder / "decoded", plain, config=config)
    return type(model).from_pretrained(folder / "decoded", dtype=torch.float32)
