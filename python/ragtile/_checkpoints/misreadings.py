"""The results that follow their convention, and that a known reader still gets wrong."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ragtile._checkpoints import patterns
from ragtile._checkpoints.selection import experts_of, obstacle_in_model
from ragtile._checkpoints.source import Headers, is_four_bit
from ragtile._checkpoints.writers import compressed_tensors, deepseek
from ragtile._checkpoints.writers.common import Writer, scheme_of
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture

TRANSFORMERS, SERVERS = "transformers", "vLLM and SGLang"
_BLOCK = FORMATS[FP8_128X128].block_rows


class Misreading(NamedTuple):
    reader: str
    what: str
    example: str


def _quantized(headers: Headers) -> dict[str, Quantized]:
    return {name: header for name, header in headers.items() if isinstance(header, Quantized)}


def _in_deepseek(name: str, weight: Quantized, is_expert: bool) -> Iterator[str]:
    # One block alone is safe: a reader that infers its size from the scales gets it right.
    if any(size > _BLOCK and size % _BLOCK for size in weight.shape[-2:]):
        yield "partial FP8 blocks, when it decodes them as on a CPU"
    if len(weight.shape) == 3:
        yield "stacked FP8 experts, when it decodes them as on a CPU"
    elif is_expert and len(patterns.fused_with(name)) > 1 and weight.shape[0] % _BLOCK:
        yield "FP8 experts whose gate and up rows would share a block"


def _in_compressed_tensors(weight: Quantized, is_expert: bool) -> Iterator[str]:
    if scheme_of(weight) == FP8_1X128 and weight.shape[-1] % _BLOCK:
        yield "FP8 rows that end in a partial block"
    if len(weight.shape) == 3:
        yield f"stacked experts in {weight.format}"
    elif is_expert and weight.format != "mxfp4":
        yield f"experts in {weight.format}"


def _in_model(name: str, format: str, model: "Architecture") -> Iterator[str]:
    recipe = model.recipe_of[name]
    if experts_of(name, model) and len(recipe.targets) == 1:
        if recipe.converter in model.joins:
            yield "separate experts in a model whose own checkpoints have stacks"
    elif recipe.converter is not None:
        yield "quantized layers that it splits, joins or reorders as they load"
    elif obstacle_in_model(name, model, format):
        yield "quantized weights that are tied, or are not in plain linear layers"


def _beside_compressed_tensors(
    headers: Headers, model: "Architecture"
) -> Iterator[tuple[str, str]]:
    """What goes wrong in the rest of a model that has this convention, with an example."""
    quantized = _quantized(headers)
    packed = [name for name, weight in quantized.items() if is_four_bit(weight.format)]
    for name, recipe in model.recipe_of.items():
        if name not in quantized and recipe.converter is not None:
            if experts_of(name, model):
                yield "unquantized experts in a quantized model", name
            elif packed:
                yield "unquantized tensors that it joins or turns as a 4-bit model loads", name
    recipes = (model.recipe_of[name] for name in packed if name in model.recipe_of)
    layers = [target for recipe in recipes for target in recipe.targets if model.is_linear(target)]
    if layers and (needed := model.read_to_initialize(layers)):
        yield "4-bit layers that the model's class initializes by name", needed


def by_transformers(
    headers: Headers, model: "Architecture | None", writer: Writer
) -> Iterator[Misreading]:
    for name, weight in _quantized(headers).items():
        found, is_expert = [], experts_of(name, model) is not None
        if model and (recipe := model.recipe_of.get(name)):
            if writer is compressed_tensors and model.is_in_dense_experts(recipe.targets[0]):
                continue  # It has a module for Llama 4's experts in this convention.
            found = list(_in_model(name, weight.format, model))
        if writer is deepseek:
            found += _in_deepseek(name, weight, is_expert)
        elif writer is compressed_tensors:
            found += _in_compressed_tensors(weight, is_expert)
        yield from (Misreading(TRANSFORMERS, what, name) for what in found)
    if model and writer is compressed_tensors:
        for what, name in _beside_compressed_tensors(headers, model):
            yield Misreading(TRANSFORMERS, what, name)


def by_servers(headers: Headers) -> Iterator[Misreading]:
    for name, weight in _quantized(headers).items():
        is_fused = len(patterns.fused_with(name)) > 1
        if scheme_of(weight) == FP8_1X128:
            yield Misreading(SERVERS, f"weights in {weight.format}", name)
        elif weight.format == FP8_128X128 and is_fused and weight.shape[-2] % _BLOCK:
            yield Misreading(SERVERS, "partial FP8 blocks in the layers that they fuse", name)
