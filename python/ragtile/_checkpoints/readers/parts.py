"""Groups a file's tensors into quantized weights, under the names of any writer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers.common import dtype_of, holds_codes, is_layer_weight, stems

# What follows a weight's name. Every scale multiplies, even `_scale_inv`, except `DIVISOR`.
DIVISOR = "_global_scale"
SCALES = ("_scale_inv", "_scale", "_scales", "_weight_scale", ".weight_scale")
GLOBAL_SCALES = ("_scale_2", "_weight_scale_2", ".weight_scale_2", DIVISOR)
# What takes the place of `weight`: DeepSeek-V4's name, Mistral's, and ComfyUI's older one.
LAYER_SCALES = ("scale", "qscale_weight", "scale_weight")
_SHARD = re.compile(r"(.*\.)(?:[a-z]+_)?(\d+)\.weight")


class Parts(NamedTuple):
    """The names of a weight's tensors. Those that it needs and lacks have the usual names."""

    data: str
    scale: str
    global_scale: str
    shards: Sequence[str] = ()  # of the table that it is a shard of, in order


class IntegerParts(NamedTuple):
    """The same for packed integers. The last three need not exist."""

    data: str
    scale: str
    zero_points: str
    g_idx: str
    shape: str = ""


def _tables(checkpoint: Checkpoint) -> dict[str, tuple[str, list[str]]]:
    """For each shard, the name that its table would have as one weight, and all its shards."""
    numbered = defaultdict(list)
    for name in checkpoint.tensors:
        if match := _SHARD.fullmatch(name):
            numbered[f"{match[1]}weight"].append((int(match[2]), name))
    tables = {table: [name for _, name in sorted(found)] for table, found in numbered.items()}
    return {
        name: (table, shards)
        for table, shards in tables.items()
        for name in shards
        if table not in checkpoint.tensors and holds_codes(checkpoint, name)
    }


def group(checkpoint: Checkpoint) -> dict[str, Parts]:
    """Each weight that has a scale. A float `logit` has none, even beside `logit_scale`."""
    tensors, tables, found = checkpoint.tensors, _tables(checkpoint), {}
    for data in tensors:
        name = data.removesuffix("_packed").removesuffix("_blocks")
        is_coded, is_in_blocks = holds_codes(checkpoint, data), data.endswith("proj_blocks")
        if not (is_coded or is_in_blocks or is_layer_weight(name)):
            continue
        table, shards = tables.get(data, (name, []))
        scales = [owner + suffix for owner in (name, table) for suffix in SCALES]
        if is_coded and is_layer_weight(name):  # A norm's own parameter may be called `scale`.
            scales += [name.removesuffix("weight") + last for last in LAYER_SCALES]
        global_scales = [owner + suffix for owner in (name, table) for suffix in GLOBAL_SCALES]
        scale = next(filter(tensors.__contains__, scales), None)
        global_scale = next(filter(tensors.__contains__, global_scales), None)
        if scale or global_scale or is_in_blocks:
            scale = scale or name + ("_scales" if is_in_blocks else "_scale")
            usual = name + DIVISOR if data.endswith("_packed") else f"{scale}_2"
            found[name] = Parts(data, scale, global_scale or usual, shards)
    return found


def packed_like_gptq(checkpoint: Checkpoint) -> dict[str, IntegerParts]:
    """A layer that has only some of the parts is listed too."""
    words = (".qweight", ".scales", ".qzeros", ".g_idx")
    layers = (layer for last in (words[0], *words[2:]) for layer in stems(checkpoint.tensors, last))
    return {f"{layer}.weight": IntegerParts(*(layer + last for last in words)) for layer in layers}


def pack_quantized(checkpoint: Checkpoint) -> dict[str, IntegerParts]:
    """compressed-tensors' integers. Its FP4 has the same names, but is stored as bytes."""
    words = ("_packed", "_scale", "_zero_point", "_g_idx", "_shape")
    tensors, found = checkpoint.tensors, {}
    for name in stems(tensors, "_packed") + stems(tensors, "_shape"):
        dtype = dtype_of(checkpoint, f"{name}_packed")
        holds_words = dtype == "I32" if dtype else name not in tensors
        if holds_words and (is_layer_weight(name) or f"{name}_scale" in tensors):
            found[name] = IntegerParts(*(name + last for last in words))
    return found
