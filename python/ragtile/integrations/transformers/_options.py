"""`RagtileConfig`."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from ragtile._checkpoints.convention import Convention
from ragtile._checkpoints.files import Json
from ragtile._checkpoints.markers import KEY
from ragtile._checkpoints.refusal import REFUSAL_KEY
from ragtile._tensor.checks import check_activation_format, check_choice, check_method
from ragtile._tensor.formats import ENCODED_FORMATS

METHOD = "ragtile"


@register_quantization_config(METHOD)
class RagtileConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """How to load a model on ragtile. The arguments are those of `from_pretrained`.

    It is saved as the marker of a published convention, so other libraries read the result.
    """

    refusal: str | None = None
    # While a model loads, this replaces its layers, which are still on the meta device.
    prepare: Callable[[Any, "RagtileConfig"], Any]

    def __init__(
        self,
        format: str | None = None,
        *,
        method: str = "nearest",
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        activation_format: str | None = None,
    ) -> None:
        check_activation_format(activation_format)
        if format is not None:
            check_choice("format", format, ENCODED_FORMATS)
            check_method("method", method, format)
        elif method != "nearest":
            raise ValueError(
                f"method is {method!r}; it chooses how to quantize, so it needs a format"
            )
        elif include or exclude:
            raise ValueError("include and exclude choose what to quantize, so they need a format")
        self.quant_method = METHOD
        self.format, self.method, self.activation_format = format, method, activation_format
        self.include, self.exclude = (
            [each] if isinstance(each, str) else list(each) for each in (include, exclude)
        )
        self.marker: Json = {}

    def mark(self, convention: Convention, even: Container[str] = ()) -> None:
        entries = convention.config_entries(even)
        self.marker, self.refusal = entries[KEY], entries.get(REFUSAL_KEY)

    def to_dict(self) -> Json:
        return dict(self.marker)
