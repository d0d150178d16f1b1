"""Where each of vLLM's quantization methods keeps its weights, which ragtile reads in place."""

from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from torch import Tensor

from ragtile import Quantized
from ragtile.integrations._engines import CannotServeError, view_of


@dataclass(frozen=True)
class Layout:
    """The parameters' names, without `w13_` for gate and up or `w2_` for down."""

    label: str
    format: str
    data: str = "weight"
    scales: str | None = "weight_scale"
    matrix_scales: str | None = None  # [E, 2] for gate and up, and [E] for down
    reciprocal: bool = False  # the matrix scales divide
    biases: bool = False  # the method loads them


# The rows and columns that share a scale.
_BLOCKS = {"fp8_128x128": (128, 128), "fp8_1x128": (1, 128), "nvfp4": (1, 16)}
_BLOCKS |= dict.fromkeys(("mxfp8", "mxfp4"), (1, 32))

_BLOCK_FP8 = Layout("block FP8", "fp8_128x128")
_CHANNEL_FP8 = Layout("per-channel FP8", "fp8_1x128")
_TENSOR_FP8 = Layout("per-tensor FP8", "fp8_1x128", scales=None, matrix_scales="weight_scale")
_MXFP4 = Layout("MXFP4", "mxfp4", biases=True)
_PACKED_MXFP4 = replace(_MXFP4, data="weight_packed")

# By the exact class, because a subclass may store other things under the same names.
_LAYOUTS = {
    "GptOssMxfp4MoEMethod": _MXFP4,
    "Mxfp4MoEMethod": _MXFP4,
    "PackedMxfp4MoEMethod": _PACKED_MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _PACKED_MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _PACKED_MXFP4,
    "CompressedTensorsW8A8Mxfp8MoEMethod": Layout("MXFP8", "mxfp8"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Layout(
        "NVFP4", "nvfp4", "weight_packed", matrix_scales="weight_global_scale", reciprocal=True
    ),
    "ModelOptNvFp4FusedMoE": Layout("NVFP4", "nvfp4", matrix_scales="weight_scale_2"),
    "ModelOptFp8MoEMethod": _TENSOR_FP8,
}


def _fp8_layout(block: list[int] | None, without_blocks: Layout) -> Layout:
    if block is None:
        return without_blocks
    if list(block) != [128, 128]:
        raise CannotServeError(f"its FP8 blocks are {list(block)}, not [128, 128]")
    return _BLOCK_FP8


def layout_of(method: Any) -> Layout:
    name = type(method).__name__
    if name == "Fp8MoEMethod":
        layout = replace(_fp8_layout(method.weight_block_size, _TENSOR_FP8), biases=True)
        return replace(layout, scales="weight_scale_inv") if method.block_quant else layout
    if name == "CompressedTensorsW8A8Fp8MoEMethod":
        per_channel = method.weight_quant.strategy == "channel"
        return _fp8_layout(method.weight_block_size, _CHANNEL_FP8 if per_channel else _TENSOR_FP8)
    if name == "UnquantizedFusedMoEMethod":
        raise CannotServeError("its weights are not quantized")
    if name == "ModelOptNvFp4FusedMoE" and method.quant_config.group_size != 16:
        raise CannotServeError(f"its NVFP4 blocks are {method.quant_config.group_size}, not 16")
    if name not in _LAYOUTS:
        raise CannotServeError(f"ragtile does not read the weights of {name}")
    return _LAYOUTS[name]


def keep(layer: Any, name: str, value: Tensor) -> None:
    """Makes it a buffer, which survives sleep. A reload keeps the address for CUDA graphs."""
    # A layerwise reload hides the buffer meanwhile, and then restores it without copying to it.
    kept = vars(layer).setdefault("ragtile_buffers", {})
    if name in kept:
        kept[name].copy_(value)
    layer.register_buffer(name, kept.setdefault(name, value), persistent=False)


def zero_padding(layer: Any, layout: Layout, intermediate: int | None) -> None:
    """A loader leaves the padding as it finds it, which may be NaN, also when it reloads.

    DeepEP pads H. `intermediate` is the part of I that gpt-oss's loader fills, if it pads I.
    """
    hidden, per_byte = layer.moe_config.hidden_dim_unpadded, 2 if "fp4" in layout.format else 1
    units = {layout.data: (1, per_byte), layout.scales: _BLOCKS[layout.format], "bias": (1, 1)}
    gate_up_rows = None if intermediate is None else 2 * intermediate  # gate and up alternate
    for stack, rows, columns in (("w13", gate_up_rows, hidden), ("w2", hidden, intermediate)):
        for part, (height, width) in units.items():
            if (parameter := getattr(layer, f"{stack}_{part}", None)) is None:
                continue
            if rows is not None:
                parameter.data[:, ceil(rows / height) :].zero_()
            if columns is not None and parameter.dim() == 3:
                parameter.data[..., ceil(columns / width) :].zero_()


def spread_matrix_scales(layer: Any, layout: Layout) -> None:
    """Repeats the scales of gate and up for their rows. vLLM's kernels keep one of the two."""
    if layout.matrix_scales is None:
        return
    for stack in ("w13", "w2"):
        experts, rows, _ = getattr(layer, f"{stack}_{layout.data}").shape
        scales = getattr(layer, f"{stack}_{layout.matrix_scales}").data.view(experts, -1, 1)
        scales = 1 / scales if layout.reciprocal else scales.clone()
        if scales.shape[1] == 2:
            scales = scales.repeat_interleave(rows // 2, 1)
        keep(layer, f"{stack}_ragtile_scales", scales)


def read_stack(layer: Any, layout: Layout, stack: str) -> Quantized:
    data = getattr(layer, f"{stack}_{layout.data}")
    spread: Any = getattr(layer, f"{stack}_ragtile_scales") if layout.matrix_scales else None
    if layout.scales is None:
        return view_of(data, spread, layout.format)
    return view_of(data, getattr(layer, f"{stack}_{layout.scales}"), layout.format, spread)
