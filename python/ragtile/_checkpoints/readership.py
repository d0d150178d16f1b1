"""Who reads a converted language model, given that they have its architecture."""

from collections.abc import Iterator

from ragtile._checkpoints import patterns
from ragtile._checkpoints.convention import Convention
from ragtile._checkpoints.readers.contents import Headers
from ragtile._checkpoints.writers import compressed_tensors, deepseek, gpt_oss
from ragtile._checkpoints.writers.common import UNQUANTIZED, scheme_of
from ragtile._tensor.formats import FORMATS, FP8_1X128, FP8_128X128
from ragtile._tensor.quantized import Quantized

_SERVERS = ("vLLM", "SGLang")
_REFUSED_BY = {FP8_1X128: _SERVERS, "mxfp8": ("SGLang",)}
_BUILT_UNQUANTIZED = ("router", "embedding", "servers build it unquantized")

# Some servers, and what they do wrong.
Obstacles = Iterator[tuple[tuple[str, ...], str]]


def _unlike_parts(stored: Headers) -> Iterator[str]:
    """A server holds all of a layer's experts, or the parts of a fused layer, in one format."""
    first_of: dict[str, str] = {}
    for name, weight in stored.items():
        scheme = scheme_of(weight) if isinstance(weight, Quantized) else UNQUANTIZED
        whole = patterns.fused_with(name)[0]
        if patterns.is_one_expert(name):
            whole = name.rpartition(".experts.")[0]
        if first_of.setdefault(whole, scheme) != scheme:
            yield name


def _obstacles(name: str, weight: Quantized, convention: Convention) -> Obstacles:
    format, writer = weight.format, convention.writer
    if servers := _REFUSED_BY.get(format):
        yield servers, f"will refuse weights in {format}"
    kind = patterns.sensitive_kind(name)
    if kind in _BUILT_UNQUANTIZED or (kind == "output head" and writer is deepseek):
        yield _SERVERS, f"build most models with {name} unquantized, and will refuse or misread it"
    is_partial = weight.shape[-2] % FORMATS[format].block_rows
    if format == FP8_128X128 and is_partial and name in patterns.fused_with(name)[:-1]:
        yield _SERVERS, f"will refuse partial FP8 blocks in {name}"
    is_llama_4 = patterns.is_llama_4(convention.model_type)
    if len(weight.shape) == 3 and writer is not gpt_oss:
        servers = ("SGLang",) if is_llama_4 and writer is deepseek else _SERVERS
        yield servers, f"will refuse or misread quantized stacks of experts, such as {name}"
    if format == "mxfp4" and patterns.is_one_expert(name):
        yield ("SGLang",), "skips MXFP4 experts in this convention as it loads most models"
    if is_llama_4 and writer is compressed_tensors and patterns.matches(name, ["q_proj"]):
        by_rows = format != FP8_128X128 and weight.zero_points is None
        yield ("SGLang",) if by_rows else _SERVERS, f"will reorder {name} without all its parts"


def _all_obstacles(convention: Convention) -> Obstacles:
    for name, weight in convention.stored.items():
        if isinstance(weight, Quantized):
            yield from _obstacles(name, weight, convention)
    for name in _unlike_parts(convention.stored):
        yield (
            _SERVERS,
            f"will refuse layers that they join, but that differ in format, as {name} does",
        )


def readers_of(convention: Convention) -> list[str]:
    refusing = {server for servers, _ in _all_obstacles(convention) for server in servers}
    if convention.verdict.fault:
        refusing.add("transformers")
    return [name for name in ("ragtile", "transformers", *_SERVERS) if name not in refusing]


def warnings_on(convention: Convention) -> Iterator[str]:
    warned: set[str] = set()
    for servers, cause in _all_obstacles(convention):
        if not warned.issuperset(servers):
            warned.update(servers)
            yield f"{' and '.join(servers)} {cause}"
    for name, weight in convention.stored.items():
        has_zero_points = isinstance(weight, Quantized) and weight.zero_points is not None
        if has_zero_points and patterns.is_expert(name, weight.shape):
            yield (
                "vLLM 0.26 and SGLang will refuse experts with zero points wherever they would "
                "not choose Marlin, as on ROCm; leave out --asymmetric to avoid that"
            )
            return
