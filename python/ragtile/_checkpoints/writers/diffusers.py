"""ComfyUI's convention under diffusers' names, which diffusers reads from one file."""

from collections.abc import Collection
from dataclasses import dataclass

from ragtile._checkpoints.writers import comfyui
from ragtile._checkpoints.writers.common import Layers, Shapes, Tensors
from ragtile._tensor.quantized import Quantized


@dataclass
class Denoiser:
    """The writer for one of diffusers' models.

    Attributes:
        linear: the weights of its linear layers.
        in_blocks: those of them that are in its repeated blocks.
    """

    class_name: str
    linear: Collection[str]
    in_blocks: Collection[str]
    NAME = comfyui.NAME

    def obstacles(self, shapes: Shapes, format: str) -> dict[str, str]:
        reason = "diffusers applies scales only in linear layers"
        return {name: reason for name in shapes if name not in self.linear}

    def pack(self, name: str, weight: Quantized) -> Tensors:
        """Without the setting, diffusers rounds the activations to the format too, on any GPU."""
        return comfyui.pack(name, weight, full_precision_matrix_mult=True)

    def marker(self, layers: Layers) -> None:
        return None
