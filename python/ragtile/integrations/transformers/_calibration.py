"""Runs a model over a text, to find how much each column of each weight matters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import torch
from rich.progress import Progress
from torch import Tensor

from ragtile.checkpoints import Architecture, Recipe
from ragtile.integrations.transformers._observers import Inputs
from ragtile.integrations.transformers._streaming import BATCH_TOKENS, Read, StreamedModel, call
from ragtile.integrations.transformers._windows import LEAST_TOKENS, batches_of


class _AtHead(BaseException):
    """Ends a run before the logits, which nothing needs and which would take the most memory."""


def _stop(*_: object) -> None:
    raise _AtHead


def _importance_of(recipe: Recipe, inputs: Mapping[str, Inputs]) -> Iterator[tuple[str, Tensor]]:
    """Follows each source's rows to the model's matrices, which may join, split or stack them."""
    rows = recipe.rows()
    if rows is None or not inputs.keys() >= rows.keys():
        return
    tokens = torch.cat([inputs[target].tokens for target in rows])
    squares = torch.cat([inputs[target].squares.cpu() for target in rows])
    if not squares.isfinite().all():
        raise ValueError(f"--calibration gave {recipe.targets[0]} inputs that are not finite")
    means = (squares / tokens[:, None]).where(tokens[:, None] >= LEAST_TOKENS, 1)

    matrices = [matrix for each in rows.values() for matrix in each.reshape(-1, each.shape[-1])]
    matrix_of_row = torch.empty(sum(map(len, matrices)), dtype=torch.int64)
    for number, own_rows in enumerate(matrices):
        matrix_of_row[own_rows] = number
    shapes = [recipe.source_shape(name) for name in recipe.sources]
    parts = matrix_of_row.split([shape[:-1].numel() for shape in shapes])
    for name, shape, part in zip(recipe.sources, shapes, parts, strict=True):
        each = [means[numbers.unique()].mean(0) for numbers in part.view(-1, shape[-2])]
        yield name, torch.stack(each).view(*shape[:-2], -1)


def _summary(model: Architecture, inputs: Mapping[str, Inputs], others: int, tokens: int) -> str:
    """`others` counts the weights whose inputs could not be observed."""
    experts = {
        name.rpartition(".")[0]: seen.tokens
        for name, seen in inputs.items()
        if model.is_stack(name)
    }
    counts = {
        "experts": [count for layer in experts.values() for count in layer.tolist()],
        "layers": [int(seen.tokens) for name, seen in inputs.items() if model.is_linear(name)]
        + [0] * others,
    }
    shares = " and ".join(
        f"{sum(count < LEAST_TOKENS for count in each)} of {len(each)} {kind}"
        for kind, each in counts.items()
        if each
    )
    return (
        f"Calibrated on {tokens:,} tokens. {shares} saw fewer than {LEAST_TOKENS} tokens, "
        "and got the plain search."
    )


def calibrate(
    model: Architecture,
    read: Read,
    chosen: Sequence[str],
    windows: Sequence[list[int]],
    device: torch.device,
    progress: Progress,
) -> tuple[dict[str, Tensor], str]:
    """Each weight's importance, which is its inputs' mean squares, and a line for the report."""
    tokens = sum(map(len, windows))
    task = progress.add_task("Calibrating", total=tokens)
    recipes = dict.fromkeys(model.recipe_of[name] for name in chosen if name in model.recipe_of)
    targets = (target for recipe in recipes for target in recipe.targets)
    streamed = StreamedModel(model, read, device, targets)
    if (head := streamed.model.get_output_embeddings()) is not None:
        head.register_forward_pre_hook(_stop)
    for ids in batches_of(windows, BATCH_TOKENS[device.type]):
        with suppress(_AtHead):
            call(streamed.model, ids.to(device), decoder_input_ids=ids.to(device))
        progress.advance(task, ids.numel())

    inputs = streamed.inputs
    importance = dict(pair for recipe in recipes for pair in _importance_of(recipe, inputs))
    others = sum(name not in importance for name in chosen)
    return importance, _summary(model, inputs, others, tokens)
