"""Says where a conversion's files are not what their user may take them for."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ragtile._checkpoints import layout
from ragtile._checkpoints.files import Checkpoint

# A destination with such a name was probably meant to be one file.
_NEAR_MISSES = (".safetensor", ".sft")


def is_one_of_several(source: Checkpoint) -> bool:
    """Whether a lone shard was opened in place of its model."""
    if source.shards != [shard := source.path]:
        return False
    if layout.is_numbered_shard(shard.name):
        return True
    for index in shard.parent.glob("*.safetensors*.json"):
        # The conversion did not use this index, so a broken one is no reason to fail.
        with suppress(OSError, ValueError):
            shards = set(layout.weight_map(index).values())
            if shards > {shard.name}:
                return True
    return False


def file_warnings(source: Checkpoint, result: Path) -> Iterator[str]:
    """To be called once `result` is written."""
    if is_one_of_several(source):
        yield (
            f"{source.path.name} is one shard of several, so {result} is only part of a model; "
            f"to convert all of it, give its folder, {source.folder}"
        )
    model = source.folder.relative_to(source.path) if source.path.is_dir() else Path()
    if not result.is_dir():
        if model.parts:
            yield f"{result} holds only the pipeline's {model}"
        return
    if result.suffix.lower() in _NEAR_MISSES or layout.is_other_format(result.name):
        yield f"{result} is a folder; a destination that ends in .safetensors is one file"
    weights = (path for path in result.rglob("*") if layout.holds_weights(path.name))
    if others := sorted({path.parent.relative_to(result) for path in weights} - {model}):
        yield f"the weights in {', '.join(map(str, others))} were copied, not quantized"
