"""Loads INT4 experts into an engine's layer in ragtile's layout, so that nothing is repacked later.

Each tensor is converted as it arrives. The engine's own loader then takes this rank's part of it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ragtile.checkpoints import Int4Packing, unpack_int4_codes, unpack_int4_zero_points
from ragtile.integrations._engines import CannotServeError

Loader = Callable[..., Any]

_CODES_PER_WORD = 8


@dataclass(frozen=True)
class Int4Source:
    """How a checkpoint stores its INT4 weights."""

    packing: Int4Packing
    group: int | None  # None for one scale in each row
    symmetric: bool

    @classmethod
    def of(
        cls, packing: Int4Packing, bits: int, group: int | None, symmetric: bool, reordered: bool
    ) -> "Int4Source":
        if bits != 4:
            raise CannotServeError(f"its weights are INT{bits}, not INT4")
        if reordered:
            raise CannotServeError("its groups follow the activations' order (act-order)")
        return cls(packing, None if group == -1 else group, symmetric)

    @classmethod
    def of_compressed_tensors(cls, args: Any, symmetric: bool) -> "Int4Source":
        reordered = args.actorder in ("group", "dynamic")
        return cls.of("compressed-tensors", args.num_bits, args.group_size, symmetric, reordered)

    @property
    def names(self) -> tuple[str, str, str]:
        """Those of the codes, the scales and the zero points."""
        if self.packing == "compressed-tensors":
            return "weight_packed", "weight_scale", "weight_zero_point"
        return "qweight", "scales", "qzeros"

    @property
    def unused_names(self) -> tuple[str, ...]:
        if self.packing == "compressed-tensors":
            return "weight_shape", "weight_g_idx", "weight_zero_point"
        return "g_idx", "qzeros", "bias"

    def group_for(self, hidden: int, intermediate: int) -> int:
        """A group is split if it is larger than ragtile's, or if a rank's shard would cut it."""
        for group in (128, 64, 32):
            if not any(size % group for size in (self.group or group, hidden, intermediate)):
                return group
        raise CannotServeError(
            f"H is {hidden}, I is {intermediate} on each rank and a group is "
            f"{self.group or 'a row'}; all must be multiples of 32 for INT4"
        )


@dataclass(frozen=True)
class ExpertSizes:
    # On this rank, with any padding.
    experts: int
    hidden: int
    intermediate: int
    gated: bool
    # In the checkpoint.
    whole_hidden: int
    whole_intermediate: int


@dataclass(frozen=True)
class _Stack:
    """The parameters of gate and up, or of down, on one rank."""

    source: Int4Source
    group: int
    shape: tuple[int, int, int]  # experts, rows and columns
    whole_columns: int  # in the checkpoint

    def _codes(self, words: Tensor, device: torch.device) -> Tensor:
        if self.source.packing == "compressed-tensors":
            return words
        return unpack_int4_codes(words.to(device), self.source.packing).view(torch.int32)

    def _regrouped(self, values: Tensor) -> Tensor:
        repeats = (self.source.group or self.whole_columns) // self.group
        if repeats == 1:
            return values
        return values.repeat_interleave(repeats, -1)[..., : self.whole_columns // self.group]

    def _scales(self, scales: Tensor, device: torch.device) -> Tensor:
        return self._regrouped(scales if self.source.packing == "compressed-tensors" else scales.mT)

    def _zero_points(self, words: Tensor, device: torch.device) -> Tensor:
        return self._regrouped(unpack_int4_zero_points(words.to(device), self.source.packing))

    def register(self, layer: Any, prefix: str, dtype: torch.dtype, loader: Loader) -> None:
        """The parameters have the checkpoint's names, by which a model finds them."""
        experts, rows, columns = self.shape
        codes, scales, zero_points = self.source.names
        parts = {
            codes: (columns // _CODES_PER_WORD, torch.int32, self._codes),
            scales: (columns // self.group, dtype, self._scales),
        }
        if not self.source.symmetric:
            parts[zero_points] = (columns // self.group, torch.uint8, self._zero_points)

        def add(name: str, data: Tensor, its_loader: Loader) -> None:
            parameter = torch.nn.Parameter(data, requires_grad=False)
            vars(parameter).update(weight_loader=its_loader, quant_method="group")
            layer.register_parameter(f"{prefix}_{name}", parameter)

        for name, (width, kind, convert) in parts.items():
            add(name, torch.zeros(experts, rows, width, dtype=kind), _converting(loader, convert))
        for name in self.source.unused_names:
            if name not in parts:
                add(name, torch.empty(experts, 0), _skipping(loader, f"{prefix}_{name}"))


def _converting(loader: Loader, convert: Callable[[Tensor, torch.device], Tensor]) -> Loader:
    @functools.wraps(loader)  # the engines read its signature and its attributes
    def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        return loader(param, convert(loaded_weight, param.device), *args, **kwargs)

    return load


def _skipping(loader: Loader, name: str) -> Loader:
    @functools.wraps(loader)
    def skip(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
        # Some writers store zeros for a layer that has no bias.
        if name.endswith("bias") and loaded_weight.any():
            raise ValueError(
                f"the checkpoint has values for the experts' {name}, but the model declares no "
                "biases; serve it without ragtile"
            )
        return True

    return skip


def create_int4_weights(
    layer: Any,
    source: Int4Source,
    group: int,
    sizes: ExpertSizes,
    dtype: torch.dtype,
    loader: Loader,
) -> None:
    """`dtype` is the model's, in which the engines also keep the scales."""
    rows = 2 * sizes.intermediate if sizes.gated else sizes.intermediate
    stacks = {
        "w13": ((sizes.experts, rows, sizes.hidden), sizes.whole_hidden),
        "w2": ((sizes.experts, sizes.hidden, sizes.intermediate), sizes.whole_intermediate),
    }
    for prefix, (shape, whole_columns) in stacks.items():
        _Stack(source, group, shape, whole_columns).register(layer, prefix, dtype, loader)
