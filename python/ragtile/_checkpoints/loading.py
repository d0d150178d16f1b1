"""Decides how a checkpoint goes into a model, and reads it one tensor at a time."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ragtile._checkpoints import advice
from ragtile._checkpoints.choices import Choices, Words
from ragtile._checkpoints.convention import general_writer
from ragtile._checkpoints.files.checkpoint import Checkpoint
from ragtile._checkpoints.model import Architecture, Recipe
from ragtile._checkpoints.patterns import is_conv1d
from ragtile._checkpoints.placement import Route, Weights, place
from ragtile._checkpoints.readers.common import unreadable
from ragtile._checkpoints.readers.contents import Contents, Weight
from ragtile._checkpoints.readers.parts import packed_like_gptq
from ragtile._checkpoints.selection import Selection
from ragtile._checkpoints.source import Source, decoded, is_activation_scale, is_cache_scale
from ragtile._checkpoints.storage import Storage, any_quantized
from ragtile._checkpoints.weights import WeightQuantizer
from ragtile._functional.machine import runs_on_gpu
from ragtile._tensor.checks import check_activation_format, check_takes_activations
from ragtile._tensor.formats import BFLOAT16, FORMATS, FP8_PER_TOKEN, ROW_FORMATS
from ragtile._tensor.holder import QuantizedModule
from ragtile._tensor.quantized import Quantized

# Gives a tensor on a device. A plain one gets the type, if that is given.
Read = Callable[[torch.device, torch.dtype | None], Tensor]


class Options:
    """How to load a model.

    Args:
        format: quantize to this while loading, as `ragtile quantize` would.
        formats: with `format`, other formats for the tensors that match some patterns, as `--set`.
        method: with `format`, `nearest` or `search`, as in `quantize`.
        symmetric: with an INT4 `format`, false gives each group a zero point.
        include: with `format`, patterns of tensors to quantize as well.
        exclude: with `format`, patterns of tensors to keep.
        activation_format: `fp8_per_token` gives FP8 activations to the layers whose weights all
            have 4 bits, and leaves the others. Any other value must suit every quantized weight.
    """

    # These two are for the pickles of release 0.2.
    symmetric = True
    formats: Mapping[str, str] = {}

    def __init__(
        self,
        format: str | None = None,
        *,
        formats: Mapping[str, str] | None = None,
        method: str = "nearest",
        symmetric: bool = True,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        activation_format: str | None = None,
    ) -> None:
        check_activation_format(activation_format)
        if not isinstance(formats, Mapping | None):
            raise TypeError(f"formats is {formats!r}; it must map patterns to formats")
        self.format, self.method, self.activation_format = format, method, activation_format
        self.symmetric, self.formats = symmetric, dict(formats or {})
        self.include, self.exclude = (
            [each] if isinstance(each, str) else list(each) for each in (include, exclude)
        )
        if choices := _choices_of(self):
            choices.check_formats(FORMATS, Words())
            choices.check_options(Words())
        elif not symmetric:
            raise ValueError("symmetric is False; it chooses how to quantize, so it needs a format")
        elif method != "nearest":
            raise ValueError(
                f"method is {method!r}; it chooses how to quantize, so it needs a format"
            )
        elif include or exclude:
            raise ValueError("include and exclude choose what to quantize, so they need a format")
        elif formats:
            raise ValueError("formats needs a format for the other tensors, such as format='bf16'")

    def activations_for(self, weights: Iterable[Quantized]) -> str | None:
        """The `activation_format` of a layer with these weights."""
        wanted = self.activation_format
        takes = all(wanted in ROW_FORMATS[weight.format] for weight in weights)
        return wanted if takes or wanted != FP8_PER_TOKEN else None

    def check_activations(self, weights: Mapping[str, Quantized]) -> None:
        if self.activation_format == FP8_PER_TOKEN:
            layers = defaultdict(list)
            for name, weight in weights.items():
                layers[name.rpartition(".")[0]].append(weight)
            if any(map(self.activations_for, layers.values())):
                return
        formats = {name: weight.format for name, weight in weights.items()}
        for name, format in (formats or {"the model": BFLOAT16}).items():
            check_takes_activations(name, format, self.activation_format)


def _choices_of(options: Options) -> Choices | None:
    if options.format is None:
        return None
    return Choices(*(getattr(options, field) for field in Choices._fields))


def _check_orientation(contents: Contents) -> None:
    """GPTQ turns the weights of GPT-2's kind of layer, and a square one would not show it."""
    checkpoint = contents.checkpoint
    for name in packed_like_gptq(checkpoint).keys() & contents.headers.keys():
        if is_conv1d(name, checkpoint.config):
            refusal = unreadable("INT4 weights in Conv1D layers", f"{name} is one")
            raise ValueError(f"{checkpoint.path} {refusal}")


def _weights_for(
    contents: Contents, model: Architecture, options: Options, accepts_plain: bool
) -> Weights:
    contents.check(model.used)
    _check_orientation(contents)
    if (choices := _choices_of(options)) is None:
        if accepts_plain or any_quantized(contents.headers):
            return contents
        raise ValueError(
            f"{contents.checkpoint.path} has no quantized weights; to quantize it while it loads, "
            "give a format, such as format='nvfp4'"
        )
    source, writer = Source(contents), general_writer(choices.quantized_formats)
    selection = Selection(source, model.with_headers(source.headers), choices, writer)
    for warning in advice.large_share_unfit(source.headers, selection):
        warnings.warn(warning, stacklevel=1)
    device = torch.device("cuda" if runs_on_gpu() else "cpu")
    return WeightQuantizer(source, selection, choices, device)


def _unused(header: Weight, _: torch.device, dtype: torch.dtype | None) -> Tensor:
    return decoded(header, dtype)


class Loading:
    """A checkpoint's way into a model. A weight that cannot stay quantized gets a warning.

    Unless `accepts_plain`, it is an error if nothing is quantized and there is no format.

    Attributes:
        model: the given one, for the checkpoint's weights as they will be once they are quantized.
        held: the weights that stay quantized, on the meta device, by their names in the model.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Architecture,
        options: Options,
        *,
        accepts_plain: bool = False,
    ) -> None:
        self._contents = Contents(checkpoint, strict=False)
        self._weights = _weights_for(self._contents, model, options, accepts_plain)
        self.model = model.with_headers(self._weights.headers)
        self._routes, self._reasons = place(self.model, self._weights)
        self._parts: dict[str, Tensor | None] = {}
        self.held = {name: header for route in self._routes for name, header in route.held.items()}
        options.check_activations(self.held)
        names_for = defaultdict(list)
        for name, reason in self._reasons.items():
            names_for[reason].append(name)
        for reason, names in names_for.items():
            warnings.warn(
                f"{len(names)} quantized weights, such as {names[0]}, are decoded as they load and "
                f"do not run on ragtile, because {reason}",
                stacklevel=1,
            )

    def storage(self) -> Storage:
        """What it takes to save the model again. Call it while the model has its plain modules."""
        return Storage(self.model, self._weights, self._routes, self._contents)

    def readers(self) -> dict[str, Read]:
        """For each entry of the state dict, a function that reads it, given a device and a type.

        A held weight has the entries of `nn.QuantizedModule.state_of`. Tensors that the model has
        no place for are there too, on the meta device, so that they can be reported.
        """
        found: dict[str, Read] = {}
        routed = {route.recipe for route in self._routes}
        for recipe in self.model.recipes:
            for target in () if recipe in routed else recipe.targets:
                found[target] = partial(self._plain, recipe, target)
        for route in self._routes:
            for name, header in route.held.items():
                for key, part in QuantizedModule.state_of(name, header).items():
                    if part is not None:
                        found[key] = partial(self._part, route, name, key)
        for name, reported in self.model.unused.items():
            if not (is_activation_scale(name) or is_cache_scale(name)):
                found[reported] = partial(_unused, self._weights.headers[name])
        return found

    def read(self, name: str) -> Weight:
        """A weight on the CPU, by its name in the model. A plain one gets the model's type."""
        cpu = torch.device("cpu")
        for route in self._routes:
            if name in route.held:
                return route.load(name, self._weights, cpu)
        (recipe,) = (recipe for recipe in self.model.recipes if name in recipe.targets)
        return self._plain(recipe, name, cpu, self.model.parameters[name].dtype)

    def _plain(
        self, recipe: Recipe, target: str, device: torch.device, dtype: torch.dtype | None
    ) -> Tensor:
        sources = (decoded(self._weights.read(name), dtype) for name in recipe.sources)
        tensor = recipe.convert(sources)[target]
        # A view would keep all of a fused layer in memory.
        return tensor.to(dtype=dtype, copy=len(recipe.targets) > 1).to(device)

    def _part(self, route: Route, name: str, key: str, device: torch.device, _: object) -> Tensor:
        """A loader asks for a weight's parts one after another."""
        if key not in self._parts:
            self._parts = QuantizedModule.state_of(name, route.load(name, self._weights, device))
        part = self._parts.pop(key)
        assert part is not None
        return part.to(device)
