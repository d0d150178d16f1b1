"""A checkpoint's weights, each with its scales, under the names of the unquantized model."""

from torch import Tensor

from ragtile._checkpoints import markers
from ragtile._checkpoints.files import Checkpoint
from ragtile._checkpoints.readers import refusals
from ragtile._checkpoints.readers.common import Take
from ragtile._tensor.formats import with_aligned_rows
from ragtile._tensor.quantized import Quantized

Weight = Tensor | Quantized


class Contents:
    """Made from the headers alone, so what cannot be read is refused before any work.

    It does not change once it is made, so several threads may call `read`.

    Attributes:
        headers: every weight on the meta device, in order of name.
        parts: for each weight, the stored tensors that hold it, with the largest first.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._readers = markers.readers(checkpoint)
        self.parts: dict[str, list[str]] = {name: [] for name in self._readers}
        headers: dict[str, Weight] = {name: self._header(name) for name in self._readers}

        taken = {part for parts in self.parts.values() for part in parts}
        plain = [name for name in checkpoint.tensors if name not in taken]
        for name in headers.keys() & plain:
            raise ValueError(f"{checkpoint.path} has {name} both quantized and not")
        refusals.check_plain(checkpoint, plain, self._readers)
        self.parts |= {name: [name] for name in plain}
        headers |= {name: checkpoint.header(name) for name in plain}
        self.headers = dict(sorted(headers.items()))

    def _assemble(self, name: str, take: Take) -> Quantized:
        path = self.checkpoint.path
        try:
            return self._readers[name](take, name)
        except KeyError as missing:
            raise ValueError(f"{path} lacks {missing}, a part of the quantized {name}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} in {path} cannot be read: {error}") from None

    def _header(self, name: str) -> Quantized:
        def take(part: str) -> Tensor:
            header = self.checkpoint.header(part)
            self.parts[name].append(part)
            return header

        weight = self._assemble(name, take)
        self.parts[name].sort(key=lambda part: -self.checkpoint.tensors[part].size)
        return weight

    def global_scale(self, name: str) -> Tensor:
        """Reads only that part of an NVFP4 weight."""

        def take(part: str) -> Tensor:
            header = self.checkpoint.header(part)
            if header.dim() < 2 or header.shape[-2:] == (1, 1):
                return self.checkpoint.read(part)
            return header.new_empty((), device="cpu").expand(header.shape)

        scale = self._assemble(name, take).global_scale
        assert scale is not None
        return scale

    def read(self, name: str) -> Weight:
        if name not in self._readers:
            return self.checkpoint.read(name)
        weight = self._assemble(name, self.checkpoint.read)
        # Aligning the rows once here spares a GEMM from copying them on every call.
        weight.data = with_aligned_rows(weight.data)
        return weight
