"""The Inductor pass that moves a router's product, and then a norm, into the operator after it.

It runs after vLLM's own passes, so a norm that they have joined to an all-reduce stays there.
"""

import inspect
import operator
import sys
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass

from ragtile.integrations.vllm._method import LOG
from ragtile.integrations.vllm._operators import OPERATORS

_LONGEST_NORM = 16384
_VIEWS = ("aten::view", "aten::reshape", "aten::_unsafe_view", "aten::alias")
_CASTS = ("prims::convert_element_type", "aten::_to_copy")
# They take the rows, and then the weight as it is stored.
_ROUTER_PRODUCTS = (
    "vllm::fp32_router_gemm_dispatch",
    "vllm::sm90_bf16x3_router_gemm",
    "vllm::ll_bf16_gemm",
    "vllm::ll_fp32w_gemm",
)


def _name(node: Any) -> str | None:
    is_operator = isinstance(node, fx.Node) and isinstance(node.target, torch._ops.OpOverload)
    return node.target._schema.name if is_operator else None


def _value(node: Any) -> Any:
    return node.meta["val"]


def _have_one_shape(a: Any, b: Any) -> bool:
    return bool(statically_known_true(sym_eq(tuple(_value(a).shape), tuple(_value(b).shape))))


def _source(node: Any, through: tuple[str, ...] = _VIEWS) -> Any:
    """Steps back over operators that keep the shape."""
    while _name(node) in through and _have_one_shape(node, node.args[0]):
        node = node.args[0]
    return node


def _untransposed(node: Any) -> Any:
    is_transpose = _name(node) == "aten::permute" and list(node.args[1]) == [1, 0]
    return node.args[0] if is_transpose else None


def _router_product(node: Any) -> tuple[Any, Any, Any]:
    """Its rows, weight and bias. The weight is None unless it is a plain linear layer."""
    name, args = _name(node), node.args
    if name == "ragtile_vllm::linear" and args[2] is None:
        return args[0], args[1], args[3]
    if name in _ROUTER_PRODUCTS:
        return args[0], args[1], None
    if name == "aten::mm":
        return args[0], _untransposed(args[1]), None
    if name == "aten::addmm" and not node.kwargs and _value(args[0]).dim() == 1:
        return args[1], _untransposed(args[2]), args[0]
    return None, None, None


def _insert(before: fx.Node, target: Any, args: tuple[Any, ...], value: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["val"] = value
    return node


def _erase_unused(node: Any) -> None:
    """And what only it used. All of these are views, casts, norms and products."""
    if node.op == "call_function" and not node.users and not node._erased and not node.is_impure():
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for each in inputs:
            _erase_unused(each)


def _replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    _erase_unused(old)


def _fuse_router(node: fx.Node) -> bool:
    x, logits, name = node.args
    rows, weight, bias = _router_product(_source(logits, _VIEWS + _CASTS))
    if weight is None or _source(rows, _VIEWS + _CASTS) is not _source(x):
        return False
    _replace(node, _insert(node, OPERATORS.experts.default, (x, weight, bias, name), _value(node)))
    return True


def _is_only_for(source: fx.Node, user: fx.Node) -> bool:
    """Whether nothing else reads `source`, or the views of it that lead to `user`."""
    readers = list(source.users)
    return len(readers) == 1 and (readers[0] is user or _is_only_for(readers[0], user))


def _norm_before(node: fx.Node) -> tuple[fx.Node, tuple[Any, ...]] | None:
    """The norm that makes its rows, and that norm's input, residual, weight and epsilon."""
    rows = norm = _source(node.args[0])
    if rows.target is operator.getitem and rows.args[1] == 0:
        norm = rows.args[0]
    if _name(norm) not in ("vllm_ir::rms_norm", "vllm_ir::fused_add_rms_norm"):
        return None
    given = dict(zip((a.name for a in norm.target._schema.arguments), norm.args)) | norm.kwargs  # noqa: B905
    x, residual, gain = given["x"], given.get("x_residual"), given["weight"]
    inputs = [x] if residual is None else [x, residual]
    if (
        gain is None
        or given.get("variance_size") is not None
        or _value(gain).dim() != 1
        or _value(gain).shape[0] > _LONGEST_NORM
        or any(_value(t).dtype != torch.bfloat16 or not _have_one_shape(t, x) for t in inputs)
        or not _is_only_for(rows, node)
    ):
        return None
    return norm, (x, residual, gain, given["epsilon"])


def _fuse_norm(node: fx.Node, fused: Any) -> bool:
    if (found := _norm_before(node)) is None:
        return False
    norm, operands = found
    sums = [user for user in norm.users if user.target is operator.getitem and user.args[1] == 1]
    if any(reader < node for total in sums for reader in total.users):
        return False
    args = (*operands, *node.args[1:])
    x = _value(operands[0])
    with x.fake_mode:
        values = _value(node), x.new_empty(0 if operands[1] is None else x.shape)
    both = _insert(node, fused, args, values)
    for total in sums:
        _replace(total, _insert(node, operator.getitem, (both, 1), values[1]))
    _replace(node, _insert(node, operator.getitem, (both, 0), values[0]))
    return True


class FusionPass(InductorPass):  # type: ignore[misc]
    def __call__(self, graph: fx.Graph) -> None:
        def calls(packet: Any) -> list[fx.Node]:
            return list(graph.find_nodes(op="call_function", target=packet.default))

        routers = sum(_fuse_router(node) for node in calls(OPERATORS.experts_by_logits))
        norms = sum(
            _fuse_norm(node, fused.default)
            for plain, fused in (
                (OPERATORS.linear, OPERATORS.norm_linear),
                (OPERATORS.experts, OPERATORS.norm_experts),
            )
            for node in calls(plain)
        )
        left = len(calls(OPERATORS.experts_by_logits))
        if norms or routers or left:
            LOG.info(
                f"ragtile's pass fused {norms} norms and {routers} routers' products in one "
                f"compiled graph, and left {left} routers to vLLM"
            )

    def uuid(self) -> str:
        digest: str = self.hash_source(inspect.getsource(sys.modules[__name__]))
        return digest
