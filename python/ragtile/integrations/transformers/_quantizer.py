"""ragtile in transformers' interface for quantizers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ragtile._checkpoints.files import Json
from ragtile.integrations.transformers._implementation import register_with_peft
from ragtile.integrations.transformers._saving import Storage

_METHOD = "ragtile"


@register_quantization_config(_METHOD)
class RagtileConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """It is saved as the marker of a published convention, so other libraries read the result.

    `prepare` replaces the layers of a model that is still on the meta device.
    """

    def __init__(self, prepare: Callable[[Any], Storage]) -> None:
        self.quant_method = _METHOD
        self.marker: Json = {}
        # transformers makes deep copies of this object, and those leave a plain function alone.
        self.prepare = lambda model: prepare(model)

    def to_dict(self) -> Json:
        return dict(self.marker)


def _refuse_to_save_a_part(*_: Any, **__: Any) -> None:
    raise ValueError("a part of a quantized model cannot be saved alone; save the whole model")


@register_quantizer(_METHOD)
class RagtileQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = True  # with adapters
    is_compileable = True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        with torch.device("cpu"):  # transformers calls this with the meta device as the default.
            self._storage = self.quantization_config.prepare(model)

    def update_weight_conversions(self, *_: Any) -> list[Any]:
        """The tensors arrive in the model's own names and shapes."""
        return []

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        del self.quantization_config.prepare  # It holds the checkpoint's files.
        self.quantization_config.marker = self._storage.marker
        if not self._storage.marker:
            del model.config.quantization_config
        model.requires_grad_(False)
        register_with_peft()
        for part in model.modules() if self._storage.marker else ():
            if part is not model and isinstance(part, PreTrainedModel):
                part.save_pretrained = _refuse_to_save_a_part

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, Json]:
        if model._hf_peft_config_loaded:  # transformers then saves only the adapter.
            return None, {}
        return self._storage.tensors(model), {}
