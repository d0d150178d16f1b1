"""Runs a model over a text, to find how much each column of each weight matters."""

import gc
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from rich.filesize import decimal
from rich.progress import Progress
from torch import Tensor

from ragtile.checkpoints import Architecture, Recipe
from ragtile.integrations.transformers._configuration import unmarked
from ragtile.integrations.transformers._loading import Deferred
from ragtile.integrations.transformers._observers import Inputs, observe

_WINDOW = 512
# With this many normal samples, a mean square is still uncertain by 18%.
_LEAST_TOKENS = 64

# Gives the values of a stored tensor, even one that is in FP8.
Read = Callable[[str], Tensor]


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's code can raise anything.
        cause = " ".join(str(error).split()) or repr(error)
        raise ValueError(f"--calibration could not {action}: {cause}") from error


def windows_of(text: str, origin: Path, folder: Path, config: Any) -> list[list[int]]:
    """Each has the tokenizer's special tokens, which some models cannot do without."""
    with _explaining(f"use the tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without its files, transformers makes a tokenizer that has no vocabulary.
        names = sorted({"tokenizer.json", *tokenizer.vocab_files_names.values()})
        if tokenizer.vocab_files_names and not any((folder / name).exists() for name in names):
            raise FileNotFoundError(f"it has none of {', '.join(names)}")
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        plain, marked = (tokenizer("a", add_special_tokens=on).input_ids for on in (False, True))
        start = marked.index(plain[0])
    before, after = marked[:start], marked[start + len(plain) :]
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    length = min(limit if limit > 0 else _WINDOW, _WINDOW) - len(before) - len(after)
    windows = [[*before, *ids[i : i + length], *after] for i in range(0, len(ids), length)]
    if (tokens := sum(map(len, windows))) < _LEAST_TOKENS:
        raise ValueError(
            f"--calibration {origin} has {tokens} tokens; it must have at least {_LEAST_TOKENS}"
        )
    return windows


def _load(read: Read, model: Architecture, dtype: torch.dtype, device: torch.device) -> Any:
    def read_as(name: str, wanted: torch.dtype | None) -> Tensor:
        return read(name).to(dtype=wanted)

    kind: Any = type(model.model)
    transformers.logging.disable_progress_bar()
    with _explaining(f"load {kind.__name__}"):
        loaded, problems = kind.from_pretrained(
            None,
            config=unmarked(model.model.config),
            state_dict={name: Deferred(partial(read_as, name)) for name in model.recipe_of},
            dtype=dtype,
            device_map="auto" if device.type == "cuda" else None,
            output_loading_info=True,
        )
        if missing := problems["missing_keys"]:
            raise ValueError(f"the checkpoint has nothing for {min(missing)}")
    return loaded


@torch.no_grad()
def _run(model: Any, window: list[int]) -> None:
    ids = torch.tensor([window], device=model.device)
    accepted = inspect.signature(model.forward).parameters
    others = {"decoder_input_ids": ids, "use_cache": False}
    with _explaining(f"run {type(model).__name__} on text"):
        model(input_ids=ids, **{key: value for key, value in others.items() if key in accepted})


def _importance_of(recipe: Recipe, inputs: dict[str, Inputs]) -> Iterator[tuple[str, Tensor]]:
    """Follows each source's rows to the model's matrices, which may join, split or stack them."""
    rows = recipe.rows()
    if rows is None or not inputs.keys() >= rows.keys():
        return
    tokens = torch.cat([inputs[target].tokens for target in rows])
    squares = torch.cat([inputs[target].squares.cpu() for target in rows])
    if not squares.isfinite().all():
        raise ValueError(f"--calibration gave {recipe.targets[0]} inputs that are not finite")
    means = (squares / tokens[:, None]).where(tokens[:, None] >= _LEAST_TOKENS, 1)

    matrices = [matrix for each in rows.values() for matrix in each.reshape(-1, each.shape[-1])]
    matrix_of_row = torch.empty(sum(map(len, matrices)), dtype=torch.int64)
    for number, own_rows in enumerate(matrices):
        matrix_of_row[own_rows] = number
    shapes = [recipe.source_shape(name) for name in recipe.sources]
    parts = matrix_of_row.split([shape[:-1].numel() for shape in shapes])
    for name, shape, part in zip(recipe.sources, shapes, parts, strict=True):
        each = [means[numbers.unique()].mean(0) for numbers in part.view(-1, shape[-2])]
        yield name, torch.stack(each).view(*shape[:-2], -1)


def _summary(model: Architecture, inputs: dict[str, Inputs], others: int, tokens: int) -> str:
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
        f"{sum(count < _LEAST_TOKENS for count in each)} of {len(each)} {kind}"
        for kind, each in counts.items()
        if each
    )
    return (
        f"Calibrated on {tokens:,} tokens. {shares} saw fewer than {_LEAST_TOKENS} tokens, "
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
    plain = {name: each for name, each in model.headers.items() if isinstance(each, Tensor)}
    dtype = Counter(plain[name].dtype for name in chosen).most_common(1)[0][0]
    size = sum(plain[name].numel() for name in model.recipe_of) * dtype.itemsize
    progress.console.print(
        f"Calibrating on {tokens:,} tokens, with the whole model in memory: {decimal(size)}.",
        highlight=False,
        soft_wrap=True,
    )

    task = progress.add_task("Calibrating", total=tokens)
    recipes = dict.fromkeys(model.recipe_of[name] for name in chosen if name in model.recipe_of)
    loaded = _load(read, model, dtype, device)
    inputs = observe(loaded, model, (target for recipe in recipes for target in recipe.targets))
    for window in windows:
        _run(loaded, window)
        progress.advance(task, len(window))
    del loaded
    gc.collect()  # The model and its observers refer to one another.

    importance = dict(pair for recipe in recipes for pair in _importance_of(recipe, inputs))
    others = sum(name not in importance for name in chosen)
    return importance, _summary(model, inputs, others, tokens)
