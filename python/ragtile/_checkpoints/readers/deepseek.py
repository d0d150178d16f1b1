"""`quant_method: fp8`: DeepSeek's marker, under which others publish too."""

from ragtile._checkpoints.files import Json
from ragtile._checkpoints.readers.common import Scheme, unreadable
from ragtile._checkpoints.readers.scales import WIDTHS

BLOCK = [128, 128]


def schemes(marker: Json) -> list[Scheme]:
    match block := marker.get("weight_block_size"):
        case None:
            return []
        case [int(height), int(width)] if height > 0 and width in WIDTHS:
            return [Scheme("", (height, width))]
    kind = "FP8 weights whose blocks are not 32 or 128 columns wide"
    return [Scheme("", refusal=unreadable(kind, f"weight_block_size is {block}"))]
