"""What transformers' own loader makes of a quantized model, in its versions 5.17 and 5.27.

It only logs a tensor that it has no place for, and runs on. The sweep in the tests checks these
rules on every architecture.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from ragtile._checkpoints import patterns
from ragtile._checkpoints.contents import Weight
from ragtile._checkpoints.source import Headers, is_cache_scale, is_four_bit
from ragtile._checkpoints.writers import deepseek
from ragtile._checkpoints.writers.common import UNQUANTIZED, scheme_of
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture

_BLOCK = FORMATS[FP8_128X128].block_rows
# Their linear layers load as they are stored, so the rules need only the tensors' names.
KNOWN_BY_NAME = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2"),
    *("granite", "smollm3", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe"),
    *("deepseek_v2", "deepseek_v3"),
)
PARTIAL_BLOCKS = "partial FP8 blocks"

# What it would misread, and a tensor that shows it.
Faults = Iterator[tuple[str, str]]


def evenly_scaled(weights: Headers) -> set[str]:
    """Those whose scales are the same along each dimension that it divides its own way."""
    return {
        name
        for name, q in weights.items()
        if isinstance(q, Quantized) and q.format == FP8_128X128
        if (dims := deepseek.evenly_divided(q.shape))
        if bool((q.scales == q.scales.amax(dims, keepdim=True)).all())
    }


def _partial_dims(weight: Quantized) -> list[int]:
    """One block alone is safe: a reader that infers its size from the scales gets it right."""
    return [dim for dim in (-2, -1) if weight.shape[dim] > _BLOCK and weight.shape[dim] % _BLOCK]


def _scheme(weight: Weight) -> str:
    return scheme_of(weight) if isinstance(weight, Quantized) else UNQUANTIZED


def _decodes(converter: Any) -> bool:
    """Whether the loader collects scales for one of the model's conversions."""
    return all(pattern.endswith(".weight") for pattern in converter._original_source_patterns)


def _finds_scales(name: str, model: "Architecture") -> bool:
    """It renames a scale apart from its weight, and then looks for the first word `weight`."""
    target, scale = model.recipe_of[name].targets[0], f"{name}_scale"
    for renaming in (each for each in model.conversions if not hasattr(each, "operations")):
        name, scale = (renaming.rename_source_key(each)[0] for each in (name, scale))
    arrives = scale == f"{name}_scale" and (target.endswith(name) or name.endswith(target))
    return arrives and name.endswith(".weight") and "weight." not in name


def _converts_rightly(weight: Weight, scheme: str | None) -> bool:
    """It broadcasts FP8's scales, drops NVFP4's global scale, and in MXFP4 drops plain tensors."""
    if not isinstance(weight, Quantized):
        return scheme != "mxfp4"
    if weight.format == FP8_1X128:
        return not is_four_bit(scheme or "") and weight.scales.shape[-1] == 1
    return weight.format == scheme == "mxfp4"


class StockLoader:
    """For tensors as they are stored. Without a model, its type must be among `KNOWN_BY_NAME`."""

    def __init__(self, headers: Headers, model: "Architecture | None") -> None:
        self._headers, self._model = headers, model
        used = model.recipe_of if model else headers
        self._quantized = {n: q for n in used if isinstance(q := headers[n], Quantized)}
        # The tensors that the loader joins, splits or reorders, in sets that go together.
        self._sets = [list(filter(patterns.is_one_expert, headers))]
        if model:
            own = (r for r in model.recipes if r.converter and r.converter not in model.joins)
            self._sets = [recipe.sources for recipe in own if _decodes(recipe.converter)]
        self._converted = {name: headers[name] for names in self._sets for name in names}
        self.has_one_scheme = len(set(map(_scheme, headers.values())) - {UNQUANTIZED}) == 1
        # It reads them all by one of compressed-tensors' schemes.
        schemes = set(map(_scheme, self._converted.values()))
        self.converted_scheme = min(schemes, key=lambda s: (s == UNQUANTIZED, s), default=None)
        self.needing_even_scales = [n for n, q in self._quantized.items() if _partial_dims(q)]

    def _in_any_convention(self) -> Faults:
        for name, weight in self._quantized.items():
            if len(weight.shape) == 3:
                yield "quantized stacks of experts", name
            elif self._model is None and (kind := patterns.sensitive_kind(name)):
                yield f"a quantized layer that is usually kept ({kind})", name
        for names in self._sets:
            if len({_scheme(self._headers[name]) for name in names}) > 1:
                yield "layers that it joins, but that are not quantized alike", names[0]
        if self._model:
            yield from self._in_recipes(self._model)

    def _in_recipes(self, model: "Architecture") -> Faults:
        for name, recipe in model.recipe_of.items():
            converter, target = recipe.converter, recipe.targets[0]
            if converter in model.joins:
                if not model.is_in_dense_experts(target):  # It has layers for Llama 4's.
                    yield "experts that it loads only as unquantized stacks", name
            elif name in self._converted:
                if len(recipe.targets) > 1:
                    yield "layers that it splits as a quantized model loads", name
            elif name in self._quantized and (converter or not _finds_scales(name, model)):
                yield "quantized weights whose scales it does not look for", name

    def in_deepseek(self) -> Faults:
        yield from self._in_any_convention()
        for name, weight in self._quantized.items():
            if _partial_dims(weight) != deepseek.evenly_divided(weight.shape):
                yield PARTIAL_BLOCKS, name

    def runs_in_fp8(self) -> bool:
        """Whether the FP8 modules that it uses on a GPU compute this model. Else it must decode."""
        for name, weight in self._quantized.items():
            rows, columns = weight.shape
            if columns % _BLOCK or (name in self._converted and rows % _BLOCK):
                return False
        if self._model is None:
            return True
        from ragtile._checkpoints.fp8_modules import can_replace

        return can_replace(self._model, self._quantized)

    def in_compressed_tensors(self, *, quantizes_cache: bool) -> Faults:
        yield from self._in_any_convention()
        for name, weight in self._converted.items():
            if not _converts_rightly(weight, self.converted_scheme):
                kind = weight.format if isinstance(weight, Quantized) else UNQUANTIZED
                yield f"{kind} experts, or other layers that it joins", name
        for name, weight in self._quantized.items():
            has_partial_rows = scheme_of(weight) == FP8_1X128 and weight.shape[-1] % _BLOCK
            if has_partial_rows or (weight.format == FP8_128X128 and _partial_dims(weight)):
                yield PARTIAL_BLOCKS, name
        if self._model:
            yield from self._in_layers(self._model)
        if quantizes_cache:  # It then does so too, by scales that are the attention's own.
            scales = list(filter(is_cache_scale, self._headers))
            if not any(name.endswith("attn.k_scale") for name in scales):
                yield "the scales of the KV cache", next(iter(scales), "k_scale")

    def _in_layers(self, model: "Architecture") -> Faults:
        packed = []
        for name, weight in self._quantized.items():
            target = model.recipe_of[name].targets[0]
            if model.is_stack(target):
                continue
            is_layer = isinstance(model.holder(target), nn.Linear | nn.Embedding)
            if model.is_tied(target) or not is_layer:
                yield "quantized weights that are tied, or are not those of a layer", name
            elif name in self._converted:
                yield "quantized layers that it joins or reorders", name
            elif is_four_bit(weight.format):
                packed.append(target)
        # With several schemes it cannot decode as it loads, so a packed layer has no `weight`.
        if packed and not self.has_one_scheme and (needed := model.read_to_initialize(packed)):
            yield "4-bit layers that the model's class initializes by name", needed
