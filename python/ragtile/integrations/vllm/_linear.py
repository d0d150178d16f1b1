"""Takes over a dense layer's method, once its weights are loaded and before they are repacked."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.model_loader import utils as loading

from ragtile import Quantized
from ragtile.integrations._dense import check_dense, dense_weight, other_format
from ragtile.integrations._engines import CannotServeError, take_over
from ragtile.integrations.vllm._operators import OPERATORS


class RagtileLinearMethod(LinearMethodBase):  # type: ignore[misc]
    """Goes before one of vLLM's methods."""

    scales_name: str | None

    def process_weights_after_loading(self, layer: Any) -> None:
        """They are read as they were loaded."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = OPERATORS.linear(x, layer.weight, _scales(layer, self.scales_name), bias)
        return result


def _scales(layer: Any, name: str | None) -> Tensor | None:
    return None if name is None else getattr(layer, name)


def _scales_name(layer: Any) -> str | None:
    """By the exact class, because a subclass may store other things under the same names."""
    name = type(layer.quant_method).__name__
    if name == "UnquantizedLinearMethod":
        return None
    if name == "CompressedTensorsLinearMethod":
        name = type(layer.scheme).__name__
    names = {"Fp8LinearMethod": "weight_scale_inv", "CompressedTensorsW8A8Fp8": "weight_scale"}
    if name not in names or list(layer.weight_block_size or ()) != [128, 128]:
        raise other_format(name)
    if getattr(layer, "is_bmm", False):
        raise CannotServeError("the model multiplies its weights by a kernel of its own")
    if getattr(loading, "is_weights_pre_processed", bool)():  # vLLM 0.26 has no such weights
        raise CannotServeError("its weights were packed for another kernel beforehand")
    return names[name]


def adopt_linear(layer: Any, device: torch.device) -> tuple[str, str]:
    """Returns the words for the log, or raises before it changes anything."""
    scales_name, method = _scales_name(layer), layer.quant_method
    kind = check_dense(layer.weight, _scales(layer, scales_name), device)
    take_over(method, RagtileLinearMethod)
    method.scales_name = scales_name
    vars(method).pop("fp8_linear", None)  # or vLLM would compile DeepGEMM's kernels for the layer
    layer.requires_unquantized_input = True  # or vLLM's activation may quantize for its own kernel
    return kind


def weight_of(layer: Any) -> Tensor | Quantized:
    return dense_weight(layer.weight, _scales(layer, layer.quant_method.scales_name))
