"""The results that follow their convention, and that a known reader still gets wrong."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ragtile._checkpoints import patterns
from ragtile._checkpoints.convention import Convention
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Headers
from ragtile._checkpoints.writers import compressed_tensors, deepseek
from ragtile._formats import FORMATS, FP8_1X128, FP8_128X128

if TYPE_CHECKING:
    from ragtile._checkpoints.architecture import Architecture

TRANSFORMERS, SERVERS = "transformers", "vLLM and SGLang"
_BLOCK = FORMATS[FP8_128X128].block_rows


class Misreading(NamedTuple):
    reader: str
    what: str
    example: str


def _has_partial_blocks(shape: tuple[int, ...]) -> bool:
    """One block alone is safe: readers that infer its size from the scales get it right."""
    return any(size > _BLOCK and size % _BLOCK for size in shape[-2:])


def _in_deepseek(name: str, shape: tuple[int, ...], selection: Selection) -> Iterator[str]:
    if _has_partial_blocks(shape):
        yield "partial FP8 blocks, when it decodes them as on a CPU"
    if len(shape) == 3:
        yield "stacked FP8 experts, when it decodes them as on a CPU"
    elif selection.experts_of(name) and len(patterns.fused_with(name)) > 1 and shape[0] % _BLOCK:
        yield "FP8 experts whose gate and up rows would share a block"


def _in_compressed_tensors(
    name: str, shape: tuple[int, ...], selection: Selection, format: str
) -> Iterator[str]:
    if len(shape) == 3:
        yield f"stacked experts in {format}"
    elif selection.experts_of(name) and format != "mxfp4":
        yield f"experts in {format}"


def _in_model(name: str, model: "Architecture", selection: Selection) -> Iterator[str]:
    recipe = model.recipe_of.get(name)
    if recipe is None or selection.experts_of(name):
        return
    if recipe.converter is not None:
        yield "quantized layers that it splits, joins or reorders as they load"
    elif selection.obstacle_in_model(name):
        yield "quantized weights that are tied, or are not in plain linear layers"


def _beside_compressed_tensors(
    model: "Architecture", selection: Selection, format: str
) -> Iterator[tuple[str, str]]:
    """What goes wrong in the rest of a model that has this convention, with an example."""
    is_packed = FORMATS[format].per_byte > 1
    for name, recipe in model.recipe_of.items():
        if name in selection.kept and recipe.converter is not None:
            if selection.experts_of(name):
                yield "unquantized experts in a quantized model", name
            elif is_packed:
                yield "unquantized tensors that it joins or turns as a 4-bit model loads", name
    recipes = (model.recipe_of[name] for name in selection.chosen if name in model.recipe_of)
    layers = (target for recipe in recipes for target in recipe.targets if model.is_linear(target))
    if is_packed and (needed := model.read_to_initialize(layers)):
        yield "4-bit layers that the model's class initializes by name", needed


def by_transformers(
    headers: Headers,
    model: "Architecture | None",
    selection: Selection,
    convention: Convention,
    format: str,
) -> Iterator[Misreading]:
    writer = convention.writer
    for name in selection.chosen:
        shape = tuple(headers[name].shape)
        found = list(_in_model(name, model, selection)) if model else []
        if writer is deepseek:
            found += _in_deepseek(name, shape, selection)
        elif writer is compressed_tensors and not convention.separates(name):
            found += _in_compressed_tensors(name, shape, selection, format)
        yield from (Misreading(TRANSFORMERS, what, name) for what in found)
    if model and writer is compressed_tensors:
        for what, name in _beside_compressed_tensors(model, selection, format):
            yield Misreading(TRANSFORMERS, what, name)


def by_servers(headers: Headers, selection: Selection, format: str) -> Iterator[Misreading]:
    if format == FP8_1X128:
        yield Misreading(SERVERS, f"weights in {format}", selection.chosen[0])
    for name in selection.chosen if format == FP8_128X128 else ():
        if len(patterns.fused_with(name)) > 1 and headers[name].shape[-2] % _BLOCK:
            yield Misreading(SERVERS, "partial FP8 blocks in the layers that they fuse", name)
