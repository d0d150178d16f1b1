"""ragtile in transformers' interface for quantizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ragtile.checkpoints import Options, Storage
from ragtile.integrations._layers.norms import unfuse_norms
from ragtile.integrations._layers.quantized import QuantizedExperts, QuantizedLinear, cached_experts
from ragtile.integrations._layers.routers import narrow_routers, stop_using_route
from ragtile.integrations._pool import parsed_size
from ragtile.integrations.transformers._caching import OPTION
from ragtile.integrations.transformers._configuration import KEY
from ragtile.integrations.transformers._former_states import take_former_formats
from ragtile.integrations.transformers._implementation import register_with_peft

_METHOD = "ragtile"


@register_quantization_config(_METHOD)
class RagtileConfig(Options, QuantizationConfigMixin):  # type: ignore[misc]
    """How to load a model on ragtile. The arguments are those of `from_pretrained`.

    It is saved as the marker of a published convention, so other libraries read the result.
    """

    quant_method = _METHOD
    marker: dict[str, Any] | None = None
    refusal: dict[str, Any] | None = None
    # While a model loads, this replaces its layers, which are still on the meta device.
    prepare: Callable[[Any], Storage]
    expert_cache: int | None = None

    def __init__(
        self, format: str | None = None, *, expert_cache: int | str | None = None, **options: Any
    ) -> None:
        super().__init__(format, **options)
        self.expert_cache = None if expert_cache is None else parsed_size(OPTION, expert_cache)

    def mark(self, entries: dict[str, Any]) -> None:
        """Takes the entries of config.json for the model as it is now."""
        self.refusal = dict(entries)
        self.marker = self.refusal.pop(KEY, None)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.marker or {})


def _refuse_to_save_a_part(*_: Any, **__: Any) -> None:
    raise ValueError("a part of a quantized model cannot be saved alone; save the whole model")


def storage_of(model: Any) -> Storage | None:
    """A dequantized model has no quantizer to hold it."""
    found = getattr(getattr(model, "hf_quantizer", model), "_storage", None)
    return found if isinstance(found, Storage) else None


def _parts_of(model: Any) -> list[Any]:
    return [m for m in model.modules() if m is not model and isinstance(m, PreTrainedModel)]


def _in_type_of_input(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


@register_quantizer(_METHOD)
class RagtileQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # with adapters
    is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        with torch.device("cpu"):  # transformers calls this with the meta device as the default.
            self._storage = self.quantization_config.prepare(model)
        self.quantization_config.mark(self._storage.entries)

    def update_weight_conversions(self, *_: Any) -> list[Any]:
        """The tensors arrive in the model's own names and shapes."""
        return []

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        del self.quantization_config.prepare  # It holds the checkpoint's files.
        model.requires_grad_(False)
        # Of the flags that make `prepare_model_for_kbit_training` turn on checkpointing, this one
        # alone means nothing else to PEFT, transformers or accelerate.
        model.hqq_quantized = True
        register_with_peft()
        narrow_routers(model)
        model.register_load_state_dict_pre_hook(take_former_formats)
        for module in model.modules():
            # In transformers 5.17 it returns the FP32 of its weight, which the next layer refuses.
            if type(module).__name__ == "DeepseekV4RMSNorm":
                module.register_forward_hook(_in_type_of_input)
        if not self.quantization_config.marker:
            del model.config.quantization_config
            return
        for part in _parts_of(model):
            part.save_pretrained = _refuse_to_save_a_part

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        kinds = QuantizedLinear | QuantizedExperts
        names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
        for name in names:
            if next(model.get_submodule(name).parameters()).is_meta:
                raise ValueError(f"{name} is offloaded; to dequantize, load the model on the CPU")
        for name in names:
            layer = model.get_submodule(name)
            model.set_submodule(name, plain := layer.dequantized(dtype))
            if hasattr(layer, "_hf_hook"):
                from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

                add_hook_to_module(plain, layer._hf_hook)
        for part in _parts_of(model):
            vars(part).pop("save_pretrained", None)
        vars(model).pop("hqq_quantized", None)
        if not hasattr(model, "peft_config"):
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
        model._storage = self._storage
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """The configuration's type, which transformers would take, does not follow a cast."""
        if cached_experts(model):
            raise ValueError(f"the experts are in a cache; to dequantize, load without {OPTION}")
        stop_using_route(model)
        unfuse_norms(model)
        if dtype not in (None, model.dtype):
            # Not `to`, which would also round the rotary frequencies and what is kept in FP32.
            for parameter in [p for p in model.parameters() if p.dtype == model.dtype]:
                parameter.data = parameter.data.to(dtype)
            model.config.dtype = dtype
        return super().dequantize(model, model.dtype)

    def is_serializable(self) -> bool:
        return True
