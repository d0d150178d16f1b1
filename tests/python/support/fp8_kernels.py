"""Lets transformers take either of its paths for block FP8, on any device and with no download.

On a GPU it keeps the weights in FP8Linear and FP8Experts, which call Triton kernels from the hub.
These stand-ins multiply by what those modules hold, and leave the activations unrounded.
"""

import contextlib
from unittest import mock

import torch
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


def decoded(weight, scales):
    *_, rows, columns = weight.shape
    assert scales.shape[-2:] == (-(-rows // 128), -(-columns // 128)), "the scales do not fit"
    steps = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return weight.float() * steps[..., :rows, :columns]


def _matmul(x, weight, scales, *_, **__):
    assert x.element_size() > 1, "the model cast its activations to the weight's type"
    return (x.float() @ decoded(weight, scales).mT).to(x.dtype)


def _batched(x, weight, scales, expert_ids, **_):
    return _matmul(x[:, None], weight.float()[expert_ids], scales[expert_ids])[:, 0]


def _grouped(x, weight, scales, tokens_per_expert, **_):
    groups = zip(x.split(tokens_per_expert.int().tolist()), weight, scales, strict=True)
    return torch.cat([_matmul(*group) for group in groups])


@contextlib.contextmanager
def fp8_path(keeps_fp8):
    """With a real GPU, transformers chooses the path that keeps FP8 by itself."""

    def choose(quantizer, *_, **__):
        quantizer.quantization_config.dequantize |= not keeps_fp8

    kernels = finegrained_fp8.FineGrainedFP8(_matmul, _batched, _grouped)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(finegrained_fp8, "_FINEGRAINED_FP8", kernels))
        stack.enter_context(mock.patch.dict("os.environ", TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR="1"))
        if not (keeps_fp8 and torch.cuda.is_available()):
            stack.enter_context(
                mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", choose)
            )
        yield
