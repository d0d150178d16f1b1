"""Finds a checkpoint's marker, which says what its tensors cannot."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cache, cached_property, partial

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.entries import KEY
from ragtile._checkpoints.files.layout import (
    MODELOPT_CONFIG,
    Json,
    as_object,
    parse_object,
    read_optional_object,
)
from ragtile._checkpoints.readers import assembly, comfyui, gptq, int4, refusals, schemes
from ragtile._checkpoints.readers.common import Reader, Scheme, holds_codes, layer_of
from ragtile._checkpoints.readers.packings import Int4Packing
from ragtile._checkpoints.readers.parts import (
    IntegerParts,
    Parts,
    group,
    pack_quantized,
    packed_like_gptq,
)
from ragtile._checkpoints.readers.schemes import MODELOPT

_METHODS: dict[str, Callable[[Json], Iterable[Scheme]]] = {
    **dict.fromkeys(("fp8", "mxfp8", "mxfp4"), schemes.of_deepseek),
    schemes.COMPRESSED_TENSORS: schemes.of_compressed_tensors,
    MODELOPT: schemes.of_modelopt,
    **dict.fromkeys(gptq.WRITERS, gptq.schemes),
}


def _in_header(checkpoint: Checkpoint) -> Json | None:
    for shard, metadata in checkpoint.metadata.items():
        if KEY in metadata:
            return parse_object(metadata[KEY], f"{KEY} in {shard}")
    return None


def _in_config(checkpoint: Checkpoint) -> Json | None:
    for config in (checkpoint.config, checkpoint.config.get("text_config")):
        if isinstance(config, dict) and config.get(KEY):
            return as_object(config[KEY], KEY)
    return None


def quantization_config(checkpoint: Checkpoint) -> Json | None:
    marker = _in_header(checkpoint)
    if marker is None:
        marker = _in_config(checkpoint)
    marker = gptq.completed(checkpoint, marker) or marker
    if marker is not None and "quant_method" in marker:
        return marker
    # Older releases of ModelOpt wrote no quant_method, and kept the details in their own file.
    if exported := read_optional_object(checkpoint.folder / MODELOPT_CONFIG):
        details = as_object(exported.get("quantization"), f"quantization in {MODELOPT_CONFIG}")
        return details | {"quant_method": MODELOPT}
    if marker is not None and marker.get("quant_library") == MODELOPT:
        return marker | {"quant_method": MODELOPT}
    return marker


class Marker:
    """Raises `ValueError` if it rules out the whole checkpoint, and not only some weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._method = checkpoint, ""
        self.settings: Json = {}
        self._integers: dict[str, IntegerParts] = {}
        header, found = _in_header(checkpoint) or {}, []
        # ModelOpt can add ComfyUI's marker to its own, but does not use ComfyUI's nibble order.
        if header.get("quant_method") == MODELOPT and "producer" in header:
            self._comfyui, found = {}, schemes.unknown_orders(checkpoint)
        else:
            self._comfyui = comfyui.marked_layers(checkpoint)
        # Markers inside the files come first: a config.json beside them may be another model's.
        found += [comfyui.scheme(*item) for item in self._comfyui.items()]
        if not self._comfyui and (marker := quantization_config(checkpoint)) is not None:
            self.settings = marker
            # Engines know ModelOpt by names such as `modelopt_fp4` too.
            self._method = re.sub("(?<=^modelopt)_.*", "", str(marker.get("quant_method")))
            if self._method not in _METHODS:
                raise ValueError(f"{checkpoint.path} {refusals.unknown_method(checkpoint, marker)}")
            refusal = schemes.whole_refusal(marker)
            if self._method in gptq.WRITERS:
                refusal = refusal or gptq.whole_refusal(checkpoint, marker)
                self._integers = packed_like_gptq(checkpoint)
            elif self._method == schemes.COMPRESSED_TENSORS:
                self._integers = pack_quantized(checkpoint)
            if refusal:
                raise ValueError(f"{checkpoint.path} {refusal}")
            found += _METHODS[self._method](marker)
        self._all_groups = list({scheme.groups for scheme in found if scheme.groups})
        self._schemes, self._schemes_of = defaultdict(list), cache(self._find_schemes)
        for scheme in found:
            self._schemes[scheme.target].append(scheme)
        try:
            self._patterns = {t: re.compile(t[3:]) for t in self._schemes if t.startswith("re:")}
        except re.error as error:
            raise ValueError(f"{KEY} has the invalid target {error.pattern!r}: {error}") from None

    @cached_property
    def _packing(self) -> Int4Packing:
        return gptq.int4_packing(self.settings)

    def _find_schemes(self, name: str) -> list[Scheme]:
        """A layer's own entry comes first, then a pattern, and then the modules around it."""
        layer = layer_of(name)
        targets = [layer, *(own for own, rule in self._patterns.items() if rule.match(layer))]
        while layer:
            targets.append(layer := layer_of(layer))
        return next((self._schemes[own] for own in targets if own in self._schemes), [])

    def covers(self, name: str) -> bool:
        """Without a marker, nothing says that scales multiply, or in which order they are."""
        if self._method in gptq.WRITERS:
            return name in self._integers
        return bool(self._method) or layer_of(name) in self._comfyui

    def weights(self) -> dict[str, Parts | IntegerParts]:
        """The quantized weights that it covers."""
        found = group(self._checkpoint).items()
        return {**{name: parts for name, parts in found if self.covers(name)}, **self._integers}

    def refusal(self, name: str) -> str | None:
        return next((own.refusal for own in self._schemes_of(name) if own.refusal), None)

    def reader(self, name: str, parts: Parts | IntegerParts) -> Reader:
        if isinstance(parts, IntegerParts):
            own = [scheme.groups for scheme in self._schemes_of(name) if scheme.groups]
            return int4.Reader(self._checkpoint, parts, self._packing, own, self._all_groups)
        if self._comfyui:
            return partial(comfyui.read, self._comfyui[layer_of(name)], parts)
        blocks = [scheme.block for scheme in self._schemes_of(name) if scheme.block]
        return partial(assembly.read, self._checkpoint, name, parts, blocks)

    def kind(self, name: str, parts: Parts | IntegerParts) -> Hashable:
        """Equal for matrices that one's reader takes as a stack just as it would each alone.

        It is None where a weight must be read alone.
        """
        tensors, layer = self._checkpoint.tensors, layer_of(name)
        if isinstance(parts, IntegerParts):
            can_stack = int4.can_stack(self._checkpoint, parts)
        else:
            can_stack = not self._comfyui and assembly.can_stack(self._checkpoint, name, parts)
        if not can_stack:
            return None
        stored = (part for part in parts if isinstance(part, str) and part in tensors)
        return (
            *((scheme.block, scheme.groups) for scheme in self._schemes_of(name)),
            *((p.removeprefix(layer), tensors[p].dtype, tensors[p].shape) for p in stored),
        )

    def needs_scale(self, name: str) -> bool:
        """FP8 that no marker covers is a plain cast, and most bytes are not packed FP4."""
        if not (name.endswith(("weight", "_proj")) and self.covers(name)):
            return False
        dtype, has_codes = self._checkpoint.tensors[name].dtype, holds_codes(self._checkpoint, name)
        if self._comfyui:
            return has_codes or bool(self.refusal(name))
        is_packed = ".experts." in name or (self._method, dtype) == (MODELOPT, "U8")
        return has_codes and (dtype.startswith("F") or is_packed)

    def is_part(self, name: str) -> bool:
        return bool(self._comfyui) and comfyui.is_marker(name)
