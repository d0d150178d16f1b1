"""Scores a language model on a text, alone or against the model that it was made from."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ragtile.integrations.transformers._streaming import BATCH_TOKENS, call
from ragtile.integrations.transformers._windows import batches_of

_MOST_LOGITS = 1 << 27
_MASK_EVERY = 7  # as in BERT's training
# Neighbouring tokens are alike, so errors come from the means of runs of about this many.
_RUN = 64


class Estimate(NamedTuple):
    value: float
    error: float  # the standard error


def _mean(values: Tensor) -> Estimate:
    runs = values.double().tensor_split(max(len(values) // _RUN, 2))
    means = torch.stack([run.mean() for run in runs])
    return Estimate(float(values.double().mean()), float(means.std()) / math.sqrt(len(runs)))


def _exponential(of: Estimate) -> Estimate:
    value = float(torch.tensor(of.value, dtype=torch.float64).exp())  # It may overflow.
    return Estimate(value, value * of.error)


def _is_masked(model: Any) -> bool:
    return type(model) is transformers.MODEL_FOR_MASKED_LM_MAPPING.get(type(model.config), None)


def predictions(
    model: Any, windows: Sequence[list[int]], mask: int | None, *, is_streamed: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each window, the logits of the tokens that the model predicts, and those tokens.

    A decoder predicts each token from those before it, an encoder-decoder the second half of a
    window from the first, and a masked model every seventh token, which `mask` hides.
    """
    if model.get_output_embeddings() is None:
        raise ValueError(
            f"{model.name_or_path} is a {type(model).__name__}, which predicts no text"
        )
    vocabulary = model.config.get_text_config().vocab_size
    size = min(_MOST_LOGITS // vocabulary, BATCH_TOKENS[model.device.type]) if is_streamed else 0
    for ids in batches_of([window for window in windows if len(window) > 2], size):
        ids = ids.to(model.device)
        if model.config.is_encoder_decoder:
            given, wanted = ids.tensor_split(2, 1)
            logits = call(model, given, labels=wanted.contiguous()).logits
        elif _is_masked(model):
            places = slice(1, -1, _MASK_EVERY)
            given, wanted = ids.clone(), ids[:, places]
            if mask is None:
                raise ValueError("a masked language model needs a tokenizer with a mask token")
            given[:, places] = mask
            logits = call(model, given).logits[:, places]
        else:
            logits, wanted = call(model, ids).logits[:, :-1], ids[:, 1:]
        if not logits.amax(-1).isfinite().all():
            raise ValueError(f"{model.name_or_path} gave logits that are not finite")
        # A view would keep the batch's logits alive while the next are computed.
        yield from ((own.clone(), tokens) for own, tokens in zip(logits, wanted, strict=True))
        del logits


def scores(
    predicted: Iterable[tuple[Tensor, Tensor]],
    reference: Iterator[tuple[Tensor, Tensor]] | None,
    advance: Callable[[], None],
) -> tuple[int, dict[str, Estimate]]:
    """The number of scored tokens, and the figures. `advance` is called after each window."""
    each = defaultdict(list)
    for logits, tokens in predicted:
        ours = logits.float().log_softmax(-1)
        each["loss"].append(-ours.gather(1, tokens[:, None])[:, 0])
        if reference is not None:
            theirs = next(reference)[0].to(ours).log_softmax(-1)
            if theirs.shape != ours.shape:
                raise ValueError(
                    f"the model gives logits of shape {list(ours.shape)} for a window, and the "
                    f"reference {list(theirs.shape)}, so they cannot be compared"
                )
            each["reference"].append(-theirs.gather(1, tokens[:, None])[:, 0])
            terms = theirs.exp() * (theirs - ours)
            each["kl"].append(terms.where(theirs > -torch.inf, 0).sum(-1))
            each["same"].append(ours.argmax(-1) == theirs.argmax(-1))
        advance()
    joined = {name: torch.cat(parts).cpu() for name, parts in each.items()}
    figures = {"perplexity": _exponential(_mean(joined["loss"]))}
    if reference is not None:
        figures |= {
            "reference_perplexity": _exponential(_mean(joined["reference"])),
            "perplexity_ratio": _exponential(_mean(joined["loss"] - joined["reference"])),
            "kl_divergence": _mean(joined["kl"]),
            "top_token_agreement": _mean(joined["same"]),
        }
    return len(joined["loss"]), figures
