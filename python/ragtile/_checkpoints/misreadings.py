"""What transformers' own loader makes of a quantized model, in its versions 5.17 and 5.27.

It only logs a tensor that it has no place for, and runs on. The sweep in the tests checks these
rules on every architecture.
"""

from collections.abc import Container, Iterator
from itertools import chain
from typing import NamedTuple

from ragtile._checkpoints import patterns
from ragtile._checkpoints.model import Architecture
from ragtile._checkpoints.readers.contents import Headers, Weight
from ragtile._checkpoints.selection import obstacle_in_model
from ragtile._checkpoints.source import is_cache_scale
from ragtile._checkpoints.writers import deepseek
from ragtile._checkpoints.writers.common import UNQUANTIZED, is_four_bit, is_integer, scheme_of
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized

_BLOCK = FORMATS[FP8_128X128].block_rows
# Their linear layers load as they are stored, so the rules need only the tensors' names.
KNOWN_BY_NAME = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2"),
    *("granite", "smollm3", "mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe"),
    *("deepseek_v2", "deepseek_v3"),
)
_PARTIAL_BLOCKS = "partial FP8 blocks"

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


def _converts_rightly(weight: Weight, scheme: str | None) -> bool:
    """It broadcasts FP8's scales, and drops a third part, such as a global scale or zero points.

    In the 4-bit schemes that it does read, it drops plain tensors.
    """
    reads_packed = scheme == "mxfp4" or (scheme in FORMATS and is_integer(scheme))
    if not isinstance(weight, Quantized):
        return not reads_packed
    if weight.format == FP8_1X128:
        return not is_four_bit(scheme or "") and weight.scales.shape[-1] == 1
    return reads_packed and scheme_of(weight) == scheme


class Verdict(NamedTuple):
    """Attributes:
    fault: what the loader could misread.
    must_decode: the marker must have it decode the weights as it loads.
    converted_scheme: it reads all that it joins or splits by this one of the schemes.
    """

    fault: str | None = None
    must_decode: bool = False
    converted_scheme: str | None = None


class StockLoader:
    """For tensors as they are stored. Without a model, its type must be among `KNOWN_BY_NAME`."""

    def __init__(self, headers: Headers, model: Architecture | None) -> None:
        self._headers, self._model = headers, model
        used = model.recipe_of if model else headers
        self._quantized = {n: q for n in used if isinstance(q := headers[n], Quantized)}
        self._sets = model.joined if model else [list(filter(patterns.is_one_expert, headers))]
        self._converted = {name: headers[name] for names in self._sets for name in names}

    def _first_fault(self, others: Faults, *, is_compressed: bool, decodes: bool) -> str | None:
        faults = [self._in_any_convention(), others]
        if model := self._model:
            own = model.misreadings(self._quantized, is_compressed=is_compressed, decodes=decodes)
            faults.insert(1, own)
        return next((f"{fault}, such as {name}" for fault, name in chain(*faults)), None)

    def _in_any_convention(self) -> Faults:
        for name, weight in self._quantized.items():
            if len(weight.shape) == 3:
                yield "quantized stacks of experts", name
            elif self._model is None and (kind := patterns.sensitive_kind(name)):
                yield f"a quantized layer that is usually kept ({kind})", name
        for names in self._sets:
            if len({_scheme(self._headers[name]) for name in names}) > 1:
                yield "layers that it joins, but that are not quantized alike", names[0]

    def on_deepseek(self, even: Container[str]) -> Verdict:
        """`even` has the weights that are `evenly_scaled`."""
        faults = (
            (_PARTIAL_BLOCKS, name)
            for name, weight in self._quantized.items()
            if _partial_dims(weight)
            != (deepseek.evenly_divided(weight.shape) if name in even else [])
        )
        fault = self._first_fault(faults, is_compressed=False, decodes=False)
        return Verdict(fault, must_decode=not (fault or self._runs_in_fp8()))

    def _runs_in_fp8(self) -> bool:
        """Whether the FP8 modules that it uses on a GPU compute this model."""
        for name, weight in self._quantized.items():
            rows, columns = weight.shape
            if columns % _BLOCK or (name in self._converted and rows % _BLOCK):
                return False
            if self._model and obstacle_in_model(name, self._model, FP8_128X128):
                return False
        return self._model is None or self._model.runs_in_fp8(self._quantized)

    def on_compressed_tensors(self, *, quantizes_cache: bool) -> Verdict:
        schemes = set(map(_scheme, self._converted.values()))
        scheme = min(schemes, key=lambda s: (s == UNQUANTIZED, s), default=None)
        # It decodes one scheme anyway, but by default too late for code that reads a `weight`.
        decodes = len(set(map(_scheme, self._headers.values())) - {UNQUANTIZED}) == 1
        faults = self._in_compressed_tensors(scheme, quantizes_cache)
        fault = self._first_fault(faults, is_compressed=True, decodes=decodes)
        return Verdict(fault) if fault else Verdict(None, decodes, scheme)

    def _in_compressed_tensors(self, scheme: str | None, quantizes_cache: bool) -> Faults:
        for name, weight in self._converted.items():
            if not _converts_rightly(weight, scheme):
                yield f"experts, or other layers that it joins, that are {_scheme(weight)}", name
        for name, weight in self._quantized.items():
            has_partial_rows = scheme_of(weight) == FP8_1X128 and weight.shape[-1] % _BLOCK
            if has_partial_rows or (weight.format == FP8_128X128 and _partial_dims(weight)):
                yield _PARTIAL_BLOCKS, name
            if (
                is_integer(weight.format)
                and weight.shape[-1] % FORMATS[weight.format].block_columns
            ):
                yield "partial groups of INT4", name
        if quantizes_cache:  # It then does so too, by scales that are the attention's own.
            scales = list(filter(is_cache_scale, self._headers))
            if not any(name.endswith("attn.k_scale") for name in scales):
                yield "the scales of the KV cache", next(iter(scales), "k_scale")
