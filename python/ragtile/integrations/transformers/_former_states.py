"""Opens release 0.2's state dicts, in which the layers beside 4-bit experts have 4 bits too."""

import copy
from typing import Any

import torch
from torch import Tensor

from ragtile import Quantized
from ragtile.integrations._layers.quantized import QuantizedLinear


def _four_bit_weight(state: dict[str, Tensor], key: str, layer: Any) -> Quantized | None:
    data, scales, global_scale = (
        state.get(f"{key}_{part}") for part in ("data", "scales", "global_scale")
    )
    # A scale of block FP8 is held as an int32, and MXFP8 has a byte for each value.
    if data is None or scales is None or scales.dtype != torch.uint8:
        return None
    rows, columns = layer.out_features, layer.in_features
    if not columns // 2 <= data.shape[1] < columns or len(data) != rows:
        return None
    data = data[:, : columns // 2]
    if global_scale is None:
        return Quantized(data, scales.view(torch.float8_e8m0fnu), "mxfp4")
    global_scale = global_scale.view(torch.float32).squeeze(0)
    return Quantized(data, scales.view(torch.float8_e4m3fn), "nvfp4", global_scale=global_scale)


def take_former_formats(model: Any, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Before a state loads, gives 4 bits to the layers that today's default gave 8 or more."""
    if (quantizer := getattr(model, "hf_quantizer", None)) is None:
        return
    changed = {}
    for name, layer in list(model.named_modules()):
        is_fp8 = isinstance(layer, QuantizedLinear) and layer.held("weight").format == "fp8_128x128"
        if not (is_fp8 or type(layer) is torch.nn.Linear):
            continue
        if (weight := _four_bit_weight(state, f"{prefix}{name}.weight", layer)) is not None:
            device = next(layer.parameters()).device
            activations = quantizer.quantization_config.activations_for([weight])
            # The state then fills this copy, whatever its own tensors share.
            own = copy.deepcopy(weight).to(device)
            model.set_submodule(
                name, QuantizedLinear(layer, own, activations).train(layer.training)
            )
            changed[f"{name.removesuffix('.base_layer')}.weight"] = weight.format
    quantizer._storage.change_formats(changed)
