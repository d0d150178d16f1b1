"""Tells the converter's user what to beware of, and how to load the result."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ragtile._checkpoints.files import layout
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.readers.contents import Headers
from ragtile._checkpoints.selection import Selection

_LARGE_SHARE = 1 / 3
_REASONS_SHOWN = 3
_FROM_PRETRAINED = "ragtile.integrations.transformers.from_pretrained"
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


def on_files(source: Checkpoint, result: Path) -> Iterator[str]:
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


def large_share_kept(headers: Headers, selection: Selection) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for name, reason in selection.kept.items():
        counts[reason] += headers[name].shape.numel()
    total = sum(header.shape.numel() for header in headers.values())
    if counts.total() >= _LARGE_SHARE * total:
        largest = counts.most_common(_REASONS_SHOWN)
        reasons = "; ".join(f"{reason}: {count / total:.1%}" for reason, count in largest)
        yield f"{counts.total() / total:.1%} of the weights were kept unquantized ({reasons})"


def large_share_unfit(headers: Headers, selection: Selection) -> Iterator[str]:
    """Of the weights that another format could have taken."""
    counts = {name: header.shape.numel() for name, header in headers.items()}
    share = sum(counts[name] for name in selection.unfit) / sum(counts.values())
    if share >= _LARGE_SHARE:
        name = selection.unfit[0]
        yield (
            f"{share:.1%} of the weights, such as {name}, stay unquantized, because "
            f"{selection.kept[name]}; a format with smaller blocks may fit them"
        )


def loading_denoiser(class_name: str, path: Path, source: Checkpoint) -> str:
    config = f"config={source.hub_name or str(source.folder)!r}"
    if source.hub_name and source.folder != source.path:
        config += f", subfolder={source.folder.name!r}"
    return (
        f"Load it with diffusers.{class_name}.from_single_file({str(path)!r}, {config}, "
        "quantization_config=diffusers.ComfyQuantizationConfig()), and pass that to the pipeline's "
        "from_pretrained. It needs comfy-kitchen."
    )


def loading_model(path: Path, why_no_model: str, fault: str | None) -> Iterator[str]:
    if why_no_model:
        yield f"Layers were chosen by their names alone, because {why_no_model}."
    if fault:
        yield f"transformers' own loader will refuse the result, because it could misread {fault}."
    yield f"Load it with {_FROM_PRETRAINED}({str(path)!r})."
