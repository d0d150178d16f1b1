"""For an integration that loads checkpoints into its library's models, and saves them again.

Describe the empty model with an `Architecture`. A `Loading` then says which weights stay quantized,
and reads the state dict. Its `Storage` turns a state dict into a checkpoint again.

An engine that reads the files itself can unpack each INT4 tensor by its `int4_packing`.
"""

from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.files.entries import is_ours, with_entries
from ragtile._checkpoints.files.replacement import replacing
from ragtile._checkpoints.loading import Loading, Options
from ragtile._checkpoints.model import Architecture, Recipe
from ragtile._checkpoints.patterns import matches
from ragtile._checkpoints.readers.gptq import int4_packing
from ragtile._checkpoints.readers.packings import (
    Int4Packing,
    unpack_int4_codes,
    unpack_int4_zero_points,
)
from ragtile._checkpoints.storage import Storage

__all__ = [
    "Architecture",
    "Checkpoint",
    "Int4Packing",
    "Loading",
    "Options",
    "Recipe",
    "Storage",
    "int4_packing",
    "is_ours",
    "matches",
    "replacing",
    "unpack_int4_codes",
    "unpack_int4_zero_points",
    "with_entries",
]
