"""MXFP4 experts as gpt-oss stores them: `[E, N, K/32, 16]` bytes, and a scale for each 16."""

from ragtile._checkpoints.files import Checkpoint, Json
from ragtile._checkpoints.readers.common import Readers, Take, stems
from ragtile._checkpoints.readers.scales import as_exponents
from ragtile._tensor.quantized import Quantized


def _read(take: Take, name: str) -> Quantized:
    blocks, scales = take(f"{name}_blocks"), take(f"{name}_scales")
    if blocks.dim() < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"its blocks have shape {list(blocks.shape)}, not [..., N, K/32, 16]")
    return Quantized(blocks.flatten(-2), as_exponents(scales), "mxfp4")


def readers(marker: Json, checkpoint: Checkpoint) -> Readers:
    return dict.fromkeys(stems(checkpoint.tensors, "_blocks"), _read)
