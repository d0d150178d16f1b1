"""The layout of each of vLLM's quantization methods, and what its weights need once loaded."""

from dataclasses import replace
from math import ceil
from typing import Any

from torch import Tensor

from ragtile.checkpoints import Int4Packing, int4_packing
from ragtile.integrations._engines import CannotServeError
from ragtile.integrations._int4 import Int4Source
from ragtile.integrations._layouts import Layout, int4_layout, plain_layout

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


def _zero_point_packing(layer: Any) -> Int4Packing:
    """GPTQ's writers differ in it."""
    config = layer.quant_config
    if hasattr(config, "packing_format"):
        marker = {"quant_method": "auto-round", "packing_format": config.packing_format}
    else:
        marker = config.full_config
    try:
        return int4_packing(marker)
    except ValueError as error:
        raise CannotServeError(str(error)) from error


def _int4_source(layer: Any, method: Any) -> Int4Source | None:
    name = type(method).__name__
    if name in ("CompressedTensorsWNA16MoEMethod", "CompressedTensorsWNA16MarlinMoEMethod"):
        return Int4Source.of_compressed_tensors(method.weight_quant, method.weight_quant.symmetric)
    if name not in ("AutoAWQMoEMethod", "AutoGPTQMoEMethod", "MoeWNA16Method"):
        return None
    config = method.quant_config
    packing: Int4Packing
    if name == "AutoAWQMoEMethod":
        packing, symmetric, reordered = "awq", not config.zero_point, False
    elif name == "AutoGPTQMoEMethod":
        packing, symmetric, reordered = "gptq", config.is_sym, config.desc_act
    else:
        packing = "gptq" if config.linear_quant_method == "gptq" else "awq"
        symmetric, reordered = not config.has_zp, config.full_config.get("desc_act", False)
    if packing == "gptq" and not symmetric:
        packing = _zero_point_packing(layer)
    return Int4Source.of(packing, config.weight_bits, config.group_size, symmetric, reordered)


def layout_of(layer: Any, method: Any) -> Layout:
    name = type(method).__name__
    if source := _int4_source(layer, method):
        config = layer.moe_config
        return int4_layout(source, config.hidden_dim, config.intermediate_size_per_partition)
    if name == "Fp8MoEMethod":
        layout = replace(_fp8_layout(method.weight_block_size, _TENSOR_FP8), biases=True)
        return replace(layout, scales="weight_scale_inv") if method.block_quant else layout
    if name == "CompressedTensorsW8A8Fp8MoEMethod":
        per_channel = method.weight_quant.strategy == "channel"
        return _fp8_layout(method.weight_block_size, _CHANNEL_FP8 if per_channel else _TENSOR_FP8)
    if name == "UnquantizedFusedMoEMethod":
        return plain_layout(layer.params_dtype)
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
    hidden = layer.moe_config.hidden_dim_unpadded
    packed = 8 if layout.int4 else 2 if "fp4" in layout.format else 1
    units = {layout.data: (1, packed), layout.scales: layout.block, "bias": (1, 1)}
    gate_up_rows = None if intermediate is None else 2 * intermediate  # gate and up alternate
    for stack, rows, columns in (("w13", gate_up_rows, hidden), ("w2", hidden, intermediate)):
        for part, (height, width) in units.items():
            if (parameter := getattr(layer, f"{stack}_{part}", None)) is None:
                continue
            if rows is not None:
                parameter.data[:, ceil(rows / height) :].zero_()
            if columns is not None and parameter.dim() == 3:
                parameter.data[..., ceil(columns / width) :].zero_()


def row_scales(layer: Any, layout: Layout, stack: str) -> Tensor:
    """Repeats the scales of gate and up for their rows. vLLM's kernels keep one of the two."""
    experts, rows, _ = getattr(layer, f"{stack}_{layout.data}").shape
    scales: Tensor = getattr(layer, f"{stack}_{layout.matrix_scales}").data.view(experts, -1, 1)
    scales = 1 / scales if layout.reciprocal else scales.clone()
    return scales.repeat_interleave(rows // 2, 1) if scales.shape[1] == 2 else scales


def spread_matrix_scales(layer: Any, layout: Layout) -> None:
    for stack in ("w13", "w2") if layout.matrix_scales else ():
        keep(layer, f"{stack}_ragtile_scales", row_scales(layer, layout, stack))
