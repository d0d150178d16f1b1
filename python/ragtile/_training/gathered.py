"""What stands in for a weight while FSDP2 has gathered it in FP8."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from ragtile._functional.weights import HasCopies, Kept, WeightOperands
from ragtile._ops.operand import from_block_fp8
from ragtile._tensor.formats import FP8_128X128

_aten = torch.ops.aten
_VIEWS = {
    _aten.alias.default,
    _aten.as_strided.default,
    _aten.detach.default,
    _aten.permute.default,
    _aten.transpose.int,
    _aten.view.default,
}
# These reach a tensor whole under inference mode.
_COMPOSITE_VIEWS = {_aten.flatten.using_ints, _aten.mT.default, _aten.view_as.default}
_FACTORIES = {_aten.empty_like.default, _aten.new_zeros.default, _aten.zeros_like.default}


class GatheredWeight(Tensor, HasCopies):
    """It has the parameter's shape and dtype, and gets its gradient, but holds only FP8 codes.

    FSDP2 frees the codes after the forward pass, and gathers them into the same tensors again.
    """

    _codes: Tensor
    _scales: Tensor
    _matrix_strides: tuple[int, ...]  # of the view that is `[G, N, K]`

    def __new__(
        cls, like: Tensor, codes: Tensor, scales: Tensor, matrix_strides: tuple[int, ...]
    ) -> "GatheredWeight":
        self = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=codes.device,
        )
        self._codes, self._scales, self._matrix_strides = codes, scales, matrix_strides
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, _: object, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in _COMPOSITE_VIEWS:
            return function.decompose(*arguments, **options)
        if function is torch.ops.ragtile.check_no_overlap.default:
            return function(*(each._codes if isinstance(each, cls) else each for each in arguments))
        if function not in _VIEWS and function not in _FACTORIES:
            raise RuntimeError(
                f"{function} reads a weight that FSDP2 gathered in FP8, which only ragtile.moe and "
                "ragtile.grouped_linear can read; leave this weight out of the FP8 gather"
            )
        self, *others = arguments
        like = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")
        if function in _FACTORIES:
            device = options.get("device") or self.device
            return function(like, *others, **options | {"device": device})
        with torch.inference_mode(self.is_inference()):
            like = function(like, *others, **options)
            view = cls(like, self._codes, self._scales, self._matrix_strides)
        return return_and_correct_aliasing(function, arguments, options, view)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, tuple[int, ...]]]:
        return ["_codes", "_scales"], (self.dtype, self._matrix_strides)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> "GatheredWeight":
        like = torch.empty_strided(shape, strides, dtype=context[0], device="meta")
        return GatheredWeight(like, parts["_codes"], parts["_scales"], context[1])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, dtype={self.dtype})"

    def _operands(self, input_gradient: bool) -> WeightOperands:
        strides = zip(self.shape, self.stride(), self._matrix_strides, strict=True)
        if self.shape != self._codes.shape or any(n > 1 and a != b for n, a, b in strides):
            raise ValueError(
                f"weight is a view of shape {list(self.shape)} that differs from the "
                f"{list(self._codes.shape)} matrices that FSDP2 gathered in FP8; pass "
                "transposed=True to gather_in_fp8 if, and only if, you multiply by weight.mT"
            )
        operand = from_block_fp8(FP8_128X128, self._codes, self._scales)
        return WeightOperands(self, operand, Kept(*operand) if input_gradient else Kept())
