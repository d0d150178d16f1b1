"""What names and shapes tell about a tensor, where the model's class does not."""

import functools
import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

from ragtile._checkpoints.files.layout import Json
from ragtile._checkpoints.readers.common import layer_of
from ragtile._checkpoints.readers.contents import Headers

_SENSITIVE = {
    "norm": ("*norm*",),
    "embedding": ("*emb*", "wte", "wpe", "shared.weight", "relative_attention_bias"),
    "output head": ("lm_head", "head", "output.weight", "score", "classifier", "final_layer"),
    "router": ("gate", "*router*", "shared_expert_gate"),
    "servers build it unquantized": ("eh_proj", "pre_projection", "indexer.weights_proj"),
    "transformers would not find its scales": ("*weight.weight",),
    "RWKV rescales it in place": ("feed_forward.value",),
}
# In a draft (multi-token prediction) layer, what is outside these joins the two inputs.
_DRAFT = ("*mtp*", "*nextn*")
_SUBLAYERS = (
    "*attn*",
    "*attention*",
    "*mlp*",
    "*ffn*",
    "*moe*",
    "*expert*",
    "feed_forward",
    "mixer",
)
# These models' layers are transformers' Conv1D, which holds its weight transposed.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
# Servers multiply by each of these sets as one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FOR_MIXTRAL = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SET_OF = {member: members for members in _FUSED for member in members}


@functools.lru_cache(1024)
def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(translate(f"*.{pattern}.*") for pattern in patterns) or "(?!)")


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern, which may use `*`, covers whole parts: `gate` misses `gate_proj`."""
    return _any_of(*patterns).match(f".{name}.") is not None


def sensitive_kind(name: str, *, is_linear: bool = False) -> str | None:
    """`is_linear` is what the model's class says. Such a layer is no norm, whatever its name."""
    kinds = (kind for kind, patterns in _SENSITIVE.items() if matches(name, patterns))
    is_draft_entry = matches(name, _DRAFT) and not matches(name, _SUBLAYERS)
    other = "servers build it unquantized" if is_draft_entry else None
    return next((kind for kind in kinds if not (is_linear and kind == "norm")), other)


def is_one_expert(name: str) -> bool:
    return bool(re.search(r"\.experts\.\d+\.\w+\.weight$", name))


def first_expert(name: str) -> str | None:
    """Servers decide for a layer's experts by these names, even where the files have Mixtral's."""
    found = re.fullmatch(r"(.*\.experts\.0)\.(w[123])\.weight", name)
    return found and f"{found[1]}.{_FOR_MIXTRAL[found[2]]}"


def is_expert(name: str, shape: Sequence[int]) -> bool:
    """Whether a layer's weight is that of one routed expert, or a stack of them."""
    return len(shape) == 3 or matches(name, ("experts",))


def is_layer(name: str, shape: Sequence[int]) -> bool:
    if len(shape) == 3:
        return matches(name, ("*expert*", "*moe*"))
    return len(shape) == 2 and name.endswith(".weight")


def is_llama_4(model_type: object) -> bool:
    """Servers reorder the rows of its Q and K as they load them."""
    return model_type in ("llama4", "llama4_text")


def is_conv1d(name: str, config: Json) -> bool:
    """A part of a model, such as `decoder`, can have a configuration of its own."""
    own = config.get(name.partition(".")[0])
    return (own if isinstance(own, dict) else config).get("model_type") in _CONV1D_MODELS


def stacks_beside(name: str) -> list[str]:
    return [f"{layer_of(name)}.{part}" for part in ("gate_up_proj", "down_proj")]


def is_transposed_stack(name: str, headers: Headers) -> bool:
    """One stack could have either orientation, but `[E, H, 2I]` with `[E, I, H]` is transposed."""
    gate_up, down = map(headers.get, stacks_beside(name))
    if gate_up is None or down is None or len(down.shape) != 3:
        return False
    experts, intermediate, hidden = down.shape
    return name in stacks_beside(name) and gate_up.shape == (experts, hidden, 2 * intermediate)


def fused_with(name: str) -> list[str]:
    """The weights that servers join this one to, itself included, in their order."""
    parent, _, member = name.removesuffix(".weight").rpartition(".")
    suffix = ".weight" * name.endswith(".weight")
    return [f"{parent}.{other}{suffix}".lstrip(".") for other in _SET_OF.get(member, (member,))]
