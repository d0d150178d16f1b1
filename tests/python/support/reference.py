"""The formats and the GEMM from their definitions, with tables and NumPy. It shares no code with
ragtile, and is slow."""

from typing import NamedTuple

import numpy as np
import torch

FORMATS = ["fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
BLOCKS = dict(zip(FORMATS, [(1, 128), (128, 128), (1, 32), (1, 32), (1, 16)], strict=True))

# Magnitudes by code.
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(c % 8 + 8 * (c >= 8)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])
E8M0 = 2.0 ** np.arange(-127, 128)


def is_fp4(format):
    return format.endswith("fp4")


def raw(tensor):
    """A tensor's bytes."""
    flat = tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8).numpy().tobytes()


def parts(q):
    """The bytes of each of a Quantized's tensors."""
    return [raw(part) for part in (q.data, q.scales, q.global_scale) if part is not None]


def random_values(kind, shape, dtype):
    if kind == "bits":  # NaN, infinities and subnormals included
        return torch.randint(256, (*shape, dtype.itemsize), dtype=torch.uint8).view(dtype)[..., 0]
    x = torch.randn(shape)
    if kind == "wide":
        x = x * 2.0 ** torch.randint(-140, 126, (*shape[:-1], 1))
    if kind == "sparse":
        x = x * (torch.rand(shape) < 0.02)
    return x.to(dtype)


def encode(values, table):
    """The nearest code; on a tie the even one."""
    midpoints = (table[:-1] + table[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    sign_bit = 8 if table is E2M1 else 128
    return (np.where(down % 2 == 0, down, up) + sign_bit * np.signbit(values)).astype(np.uint8)


def decode(codes, table):
    magnitudes = table if table is E2M1 else np.append(table, np.nan)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)[codes]


class Matrix(NamedTuple):
    codes: np.ndarray  # one for each element
    scales: np.ndarray  # float32, or uint8 codes
    global_scale: np.float32
    values: np.ndarray


@np.errstate(all="ignore")
def quantize(x, format, global_scale=None, pow2_scales=False):
    x = x.float().cpu().numpy()
    (rows, columns), (height, width) = x.shape, BLOCKS[format]
    table = E2M1 if is_fp4(format) else E4M3
    padded = np.pad(x, ((0, -rows % height), (0, -columns % width)))
    blocks = padded.reshape(len(padded) // height, height, padded.shape[1] // width, width)
    amax = np.abs(blocks).max(axis=(1, 3))
    finite = np.isfinite(amax)
    ideal = np.where(finite, amax, 0) / np.float32(table[-1])

    if global_scale is None:
        global_scale = np.abs(x[np.isfinite(x)]).max(initial=0) / np.float32(2688) or 1
    global_scale = np.float32(global_scale)
    if format == "nvfp4":
        scales = np.where(finite, encode(ideal / global_scale, E4M3), 0x7F).astype(np.uint8)
        effective = decode(scales, E4M3) * global_scale
    elif format.startswith("mx"):
        scales = np.where(finite, np.searchsorted(E8M0, ideal), 0xFF).astype(np.uint8)
        effective = np.append(E8M0, np.nan).astype(np.float32)[scales]
    else:
        ideal = np.maximum(ideal, np.float32(2.0**-126))
        ideal = E8M0[np.searchsorted(E8M0, ideal)] if pow2_scales else ideal
        scales = effective = np.where(finite, ideal, np.nan).astype(np.float32)

    effective = effective.repeat(height, 0).repeat(width, 1)[:rows, :columns]
    codes = np.where(effective > 0, encode(x / effective, table), 0).astype(np.uint8)
    return Matrix(codes, scales, global_scale, decode(codes, table) * effective)


def pack(codes, nibble_order):
    codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    even, odd = codes[:, ::2], codes[:, 1::2]
    return even | odd << 4 if nibble_order == "low_first" else even << 4 | odd


def swizzle(scales):
    padded = np.pad(scales, ((0, -scales.shape[0] % 128), (0, -scales.shape[1] % 4)))
    r, c = np.indices(padded.shape)
    tile = r // 128 * (padded.shape[1] // 4) + c // 4
    result = np.empty(padded.size, np.uint8)
    result[512 * tile + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4] = padded
    return result.reshape(padded.shape)


def block_fp8_values(q):
    """In float64, on the tensor's device."""
    if q.scales.shape[-1] == 1 and q.format == "fp8_1x128":
        return q.data.double() * q.scales.double()
    scales = q.scales.double().repeat_interleave(128, -1)
    if q.format == "fp8_128x128":
        scales = scales.repeat_interleave(128, -2)
    return q.data.double() * scales[..., : q.shape[-2], : q.shape[-1]]


def mxfp4_as_fp8(codes, scales):
    """The values by which FP8 rows are multiplied, in float64. K is a multiple of 128."""
    exponents = scales.astype(int).reshape(len(scales), -1, 4, 1) - 127
    greatest = exponents.max(2, keepdims=True)
    elements = decode(codes, E2M1).reshape(len(codes), -1, 4, 32)
    fp8 = decode(encode(elements * 2.0 ** (exponents - greatest + 6), E4M3), E4M3)
    return (fp8 * 2.0 ** (greatest - 6)).reshape(codes.shape)


def grouped_gemm(a, b, sizes, bias=None):
    rows, weights = block_fp8_values(a), block_fp8_values(b)
    result = rows.new_zeros(len(rows), b.shape[1])
    start = 0
    for group, size in enumerate(sizes):
        span = slice(start, start + size)
        result[span] = rows[span] @ weights[group].T + (0 if bias is None else bias[group].double())
        start += size
    return result


def spans(sizes):
    ends = np.cumsum(sizes, dtype=int).tolist()
    return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


def rounded(x, format):
    """The values that quantizing leaves of a matrix, in float64."""
    return torch.from_numpy(quantize(x.detach(), format).values).double()


def linear_products(x, weight, dy, sizes, rounded=rounded):
    """The output, the input gradient and the weight gradient, each on its own rounded operands."""
    y, dx, dweight = (torch.zeros(t.shape, dtype=torch.float64) for t in (dy, x, weight))
    for group, span in enumerate(spans(sizes)):
        matrix = rounded(weight[group], "fp8_128x128")
        y[span] = rounded(x[span], "fp8_1x128") @ matrix.T
        dx[span] = rounded(dy[span], "fp8_1x128") @ matrix
        dweight[group] = rounded(dy[span].T, "fp8_1x128") @ rounded(x[span], "fp8_128x128")
    return y, dx, dweight


def exact(x, format):
    return x.detach().cpu().double()
