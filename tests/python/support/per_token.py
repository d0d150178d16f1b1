"""What `fp8_per_token` rounds its operands to, from the manual's definitions, with NumPy."""

import numpy as np
import ragtile
import reference
import torch
from reference import E2M1, E4M3

PER_TOKEN = {"activation_format": "fp8_per_token"}
FORMATS = ["mxfp4", "nvfp4", "int4_g32", "int4_g64", "int4_g128"]
# Arguments of `quantize`.
LAYOUTS = [
    {"format": "mxfp4"},
    {"format": "mxfp4", "scale_layout": "swizzled", "nibble_order": "high_first"},
    {"format": "nvfp4"},
    {"format": "nvfp4", "scale_layout": "swizzled", "nibble_order": "high_first"},
    {"format": "int4_g32", "symmetric": False},
    {"format": "int4_g64", "nibble_order": "high_first"},
    {"format": "int4_g128", "symmetric": False},
]


def e4m3(values):
    return reference.decode(reference.encode(values, E4M3), E4M3).astype(np.float64)


def rounded_rows(x):
    """In float64, on the CPU."""
    x = x.detach().float().cpu().numpy()
    amax = np.abs(x).max(-1, keepdims=True, initial=0)
    scales = np.maximum(amax / np.float32(448), np.float32(2.0**-126))
    return torch.from_numpy(e4m3(x / scales) * scales)


def _codes(q):
    data = q.data.numpy()
    halves = [data & 15, data >> 4][:: 1 if q.nibble_order == "low_first" else -1]
    return np.stack(halves, -1).reshape(*data.shape[:-1], 2 * data.shape[-1])[..., : q.shape[-1]]


def _scales(q, width):
    """One for each element."""
    stored = q.scales.bfloat16() if q.format.startswith("int4") else q.scales
    scales, (*_, rows, columns) = stored.float().double().numpy(), q.shape
    if q.scale_layout == "swizzled":
        r, c = np.indices((rows, -(-columns // width)))
        tile = r // 128 * (scales.shape[-1] // 4) + c // 4
        flat = scales.reshape(*scales.shape[:-2], scales.shape[-2] * scales.shape[-1])
        scales = flat[..., 512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4]
    return scales.repeat(width, -1)[..., :columns]


def _in_each_block(reduce, values, width):
    starts = np.arange(0, values.shape[-1], width)
    return reduce.reduceat(values, starts, -1).repeat(width, -1)[..., : values.shape[-1]]


def _ceiling(scales):
    """The least of 2^-114, 2^-106 and so on that is above every scale of the 128 elements."""
    ceilings = np.append(2.0 ** np.arange(-114, 128, 8), 2.0**128)
    greatest = _in_each_block(np.maximum, np.abs(scales), 128)
    return ceilings[np.searchsorted(ceilings, greatest, "right")]


def rounded_weights(q):
    """The values by which such rows are multiplied, in float64, on the CPU."""
    q = q.to("cpu")
    codes = _codes(q)
    if codes.size == 0:
        return torch.zeros(q.shape, dtype=torch.float64)
    if q.format == "nvfp4":
        values = 8 * e4m3(reference.decode(codes, E2M1) * _scales(q, 16) / 8)
        each = q.global_scale.double()
        each = each if each.dim() == len(q.shape) else each[..., None, None]
        return torch.from_numpy(values) * each
    if q.format == "mxfp4":
        elements, scales = reference.decode(codes, E2M1), _scales(q, 32)
        unit = _ceiling(scales * _in_each_block(np.logical_or, elements != 0, 32)) / 128
        return torch.from_numpy(e4m3(elements * scales / unit) * unit)
    width = int(q.format.removeprefix("int4_g"))
    scales = _scales(q, width)
    zeros = 8 if q.zero_points is None else q.zero_points.numpy().repeat(width, -1)
    unit = _ceiling(scales) / 16
    elements = codes.astype(int) - (zeros if q.zero_points is None else zeros[..., : q.shape[-1]])
    halves = (elements * scales / unit).astype(np.float16)
    return torch.from_numpy(e4m3(halves.astype(np.float64)) * unit)


def quantized_rows(x):
    return ragtile.quantize(x, "fp8_per_token")
