"""Records what a running model multiplies by each of its weights."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ragtile.checkpoints import Architecture
from ragtile.integrations._layers.experts import (
    activate,
    has_dense_input,
    has_stacks,
    holds_transposed,
    stack_names,
)


class Inputs:
    """For each matrix of a weight, how many rows it was given, and each column's sum of squares."""

    def __init__(self, matrices: int, columns: int) -> None:
        self.tokens = torch.zeros(matrices, dtype=torch.int64)
        self.squares = torch.zeros(matrices, columns)

    def add(self, rows: Tensor, matrix: int = 0) -> None:
        rows = rows.reshape(-1, rows.shape[-1])
        self.tokens[matrix] += len(rows)
        self.squares = self.squares.to(rows.device)
        self.squares[matrix] += rows.float().square().sum(0)


class _ObservedExperts:
    """Runs the experts one by one, because no hook sees the rows between their two products."""

    def __init__(self, experts: Any, inputs: dict[str, Inputs]) -> None:
        self._experts, self._inputs = experts, inputs

    def _multiply(self, stack: str, rows: Tensor, expert: int) -> Tensor:
        experts = self._experts
        if stack in self._inputs:
            self._inputs[stack].add(rows, expert)
        weight = getattr(experts, stack)[expert].to(rows.dtype)
        has_bias = getattr(experts, "has_bias", False)
        bias = getattr(experts, f"{stack}_bias")[expert] if has_bias else None
        return nn.functional.linear(rows, weight.T if holds_transposed(experts) else weight, bias)

    def _run(self, rows: Tensor, expert: int) -> Tensor:
        first, down = stack_names(self._experts)
        inner = activate(self._experts, self._multiply(first, rows, expert))
        rows = self._multiply(down, inner, expert)
        if getattr(self._experts, "has_post_expert_norm", False):
            ids = torch.full(rows.shape[:1], expert, device=rows.device)
            rows = self._experts._apply_post_expert_norm(rows, ids)
        return rows

    def routed(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            if 0 <= expert < len(self._experts.down_proj):
                tokens, slots = torch.where(top_k_index == expert)
                rows = self._run(hidden_states[tokens], expert).float()
                output.index_add_(0, tokens, rows * top_k_weights[tokens, slots, None])
        return output.to(hidden_states.dtype)

    def dense(self, hidden_states: Tensor) -> Tensor:
        """Each expert has a row for every token, which is zero unless the token is routed to it."""
        output = torch.zeros_like(hidden_states)
        count = len(self._experts.down_proj)
        pairs = zip(hidden_states.chunk(count), output.chunk(count), strict=True)
        for expert, (rows, results) in enumerate(pairs):
            is_routed = (rows != 0).any(-1)
            results[is_routed] = self._run(rows[is_routed], expert)
        return output


def _observe_linear(layer: nn.Module, inputs: Inputs) -> None:
    layer.register_forward_pre_hook(lambda _, arguments: inputs.add(arguments[0]))


def _observe_experts(experts: nn.Module, inputs: dict[str, Inputs]) -> None:
    observed = _ObservedExperts(experts, inputs)
    experts.forward = observed.dense if has_dense_input(experts) else observed.routed


def observe(
    model: nn.Module, architecture: Architecture, parameters: Iterable[str]
) -> dict[str, Inputs]:
    """Changes `model` so that running it fills the result.

    All its experts then run one by one, in their inputs' type. Parameters other than linear layers'
    weights and stacks of experts are left out.
    """
    found: dict[str, Inputs] = {}
    stacks_of: dict[nn.Module, dict[str, Inputs]] = {
        m: {} for m in model.modules() if has_stacks(m)
    }
    for name in parameters:
        module, shape = (
            model.get_submodule(name.rpartition(".")[0]),
            model.get_parameter(name).shape,
        )
        if architecture.is_linear(name):
            found[name] = Inputs(1, shape[1])
            _observe_linear(module, found[name])
        elif architecture.is_stack(name):
            inputs = Inputs(shape[0], shape[1 if holds_transposed(module) else 2])
            found[name] = stacks_of[module].setdefault(name.split(".")[-1], inputs)
    for experts, stacks in stacks_of.items():
        _observe_experts(experts, stacks)
    return found
