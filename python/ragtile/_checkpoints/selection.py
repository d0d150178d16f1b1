"""Decides which tensors are quantized, and gives a reason for each that is not."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from ragtile._checkpoints.files import FLOAT_DTYPES, Checkpoint
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.writers.common import Layers, Writer

_SENSITIVE = {
    "norm": ("*norm*",),
    "embedding": ("*emb*", "wte", "wpe", "shared.weight", "relative_attention_bias"),
    "output head": ("lm_head", "head", "output.weight", "score", "classifier", "final_layer"),
    "router": ("gate", "*router*", "shared_expert_gate"),
}
# These models' layers are transformers' Conv1D, which holds its weight transposed.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern covers whole parts of a name, so `gate` does not match `gate_proj`."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _is_layer(name: str, shape: Sequence[int]) -> bool:
    if len(shape) == 3:
        return matches(name, ("*expert*", "*moe*"))
    return len(shape) == 2 and name.endswith(".weight")


def _is_transposed(checkpoint: Checkpoint, name: str) -> bool:
    """One stack could have either orientation, but `[E, H, 2I]` with `[E, I, H]` is transposed."""
    gate_up, down = (
        checkpoint.tensors.get(f"{layer_of(name)}.{part}") for part in ("gate_up_proj", "down_proj")
    )
    if gate_up and down and len(down.shape) == 3:
        experts, intermediate, hidden = down.shape
        return gate_up.shape == (experts, hidden, 2 * intermediate)
    return checkpoint.config.get("model_type") in _CONV1D_MODELS


def _default_reason(checkpoint: Checkpoint, name: str, writer: Writer) -> str | None:
    shape = checkpoint.tensors[name].shape
    for kind, patterns in _SENSITIVE.items():
        if matches(name, patterns):
            return kind
    if not _is_layer(name, shape):
        return "not a linear layer's weight"
    if _is_transposed(checkpoint, name):
        return "stored as [K, N]"
    if len(shape) == 3 and not writer.HAS_STACKS:
        return f"{writer.NAME} has no stacked experts"
    return None


def reasons_to_keep(
    checkpoint: Checkpoint,
    format: str,
    writer: Writer,
    include: Sequence[str],
    exclude: Sequence[str],
) -> dict[str, str]:
    """Tensors with no entry are to be quantized."""
    for option, patterns in (("--include", include), ("--exclude", exclude)):
        for pattern in patterns:
            if not any(matches(name, [pattern]) for name in checkpoint.tensors):
                raise ValueError(
                    f"{option} {pattern!r} matches no tensor; a pattern covers whole parts of a "
                    "name, between dots, and may use *"
                )

    shapes = {name: stored.shape for name, stored in checkpoint.tensors.items()}
    obstacles = writer.obstacles(shapes, format)

    def reason(name: str) -> str | None:
        stored = checkpoint.tensors[name]
        if name.endswith((".bias", "_bias")):
            return "bias"
        if len(stored.shape) not in (2, 3) or stored.size == 0:
            return "not a matrix"
        if stored.dtype not in FLOAT_DTYPES:
            return f"of type {stored.dtype}"
        if matches(name, exclude):
            return "--exclude"
        by_default = None if matches(name, include) else _default_reason(checkpoint, name, writer)
        return by_default or obstacles.get(name)

    return {name: why for name in checkpoint.tensors if (why := reason(name))}


def layers(checkpoint: Checkpoint, kept: dict[str, str]) -> Layers:
    """The modules that a reader must be told about."""
    chosen = sorted(checkpoint.tensors.keys() - kept.keys())
    quantized = [layer_of(name) for name in chosen]
    embeddings = [layer_of(name) for name in chosen if matches(name, _SENSITIVE["embedding"])]
    plain = {layer_of(name) for name in kept if _is_layer(name, checkpoint.tensors[name].shape)}
    # A head that shares the embedding's weight is in the model, but not in its files.
    return Layers(quantized, sorted((plain | {"lm_head"}).difference(quantized)), embeddings)
