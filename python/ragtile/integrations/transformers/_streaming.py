"""An unquantized model that runs in FP32, and holds one of its layers at a time."""

import ctypes
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from torch import Tensor, nn

from ragtile.checkpoints import Architecture, Recipe
from ragtile.integrations.transformers._configuration import unmarked
from ragtile.integrations.transformers._errors import explaining
from ragtile.integrations.transformers._observers import Inputs, observe

# Each batch reads all the weights again, and its activations take the rest of the memory.
BATCH_TOKENS = {"cpu": 4096, "cuda": 16384}

# Gives the values of a stored tensor, even one that is quantized.
Read = Callable[[str], Tensor]


@torch.no_grad()
def call(model: Any, ids: Tensor, **options: Any) -> Any:
    """Runs any model of text on a batch. It is given those of the options that it takes."""
    accepted = inspect.signature(model.forward).parameters
    options = {key: own for key, own in options.items() if key in accepted}
    with explaining(f"could not run {type(model).__name__} on text"):
        return model(input_ids=ids, **options)


def _layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The members of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + name
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _around_head(model: Any, layers: Collection[str]) -> Iterator[str]:
    """The output head, or the small module around it, which may use its weight directly."""
    head = model.get_output_embeddings()
    for name in (name for name, module in model.named_modules() if module is head):
        parent = name.rpartition(".")[0]
        yield name if any(layer.startswith(parent) for layer in layers) else parent or name


def _without_weights(like: Any) -> Any:
    """Its parameters are on the meta device, and its buffers are real."""
    config = unmarked(like.config)
    config._attn_implementation = None  # The default holds no matrix of scores.
    config.use_cache = config.get_text_config().use_cache = False
    # RWKV would change all its layers at once, for FP16's sake.
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0
    with init_empty_weights(include_buffers=False):
        return type(like)._from_config(config, dtype=torch.float32)


class StreamedModel:
    """A layer's weights are read when it is called, and dropped when it returns.

    So the model's own code runs unchanged, whatever its layers pass to one another. An absent
    weight is one NaN in its full shape, which shows if any code reads it outside its layer.

    Attributes:
        model: call it on large batches, since each call reads all the weights.
        inputs: what the `observed` parameters have been multiplied by so far.
    """

    def __init__(
        self,
        architecture: Architecture,
        read: Read,
        device: torch.device,
        observed: Iterable[str] = (),
    ) -> None:
        self._architecture, self._read, self._device = architecture, read, device
        self.model = _without_weights(architecture.model)
        self._origins = self._find_origins()
        self._shapes = {n: p.shape for n, p in self.model.named_parameters(remove_duplicate=False)}
        for name in self._shapes.keys() - self._origins.keys():  # such as a table of sinusoids
            self._set(name, torch.zeros(self._shapes[name]))
            self.model._init_weights(self.model.get_submodule(name.rpartition(".")[0]))
        self._drop(self._shapes.keys() & self._origins.keys())

        layers = set(_layers(self.model))
        layers.update(_around_head(self.model, layers))
        names_in = defaultdict(list)
        for name in self._origins:
            parents = accumulate(name.split("."), "{}.{}".format)
            owner = next(filter(layers.__contains__, parents), None)
            names_in[owner if name in self._shapes else None].append(name)
        self._load(names_in.pop(None, []))
        self.model.to(device).eval()
        self.inputs: Mapping[str, Inputs] = observe(self.model, architecture, observed)
        for layer, names in names_in.items():
            module = self.model.get_submodule(layer)
            # Not hooks, since some models call a layer's `forward` themselves.
            module.forward = partial(self._run, names, module.forward)

    def _run(self, names: list[str], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._load(names)
        try:
            return forward(*args, **kwargs)
        finally:
            self._drop(names)

    def _find_origins(self) -> dict[str, tuple[Recipe, str]]:
        """For each entry of the state dict, the recipe and the target that have its values."""
        architecture, model = self._architecture, self.model
        ties, recipes = architecture.ties, architecture.recipes
        made = {target: (recipe, target) for recipe in recipes for target in recipe.targets}
        of_tied = {ties.get(target, target): origin for target, origin in made.items()}
        optional = [*model._keys_to_ignore_on_load_missing, *model._keys_to_ignore_on_save]
        origins = {}
        for name in architecture.parameters:
            if origin := made.get(name) or of_tied.get(ties.get(name, name)):
                origins[name] = origin
            elif not any(re.search(pattern, name) for pattern in optional):
                raise ValueError(f"the checkpoint has nothing for {name}")
        return origins

    def _set(self, name: str, value: Tensor) -> None:
        layer, _, own = name.rpartition(".")
        is_parameter = name in self._shapes
        held = nn.Parameter(value, requires_grad=False) if is_parameter else value
        setattr(self.model.get_submodule(layer), own, held)

    def _load(self, names: Iterable[str]) -> None:
        made: dict[str, Tensor] = {}
        for name in names:
            recipe, target = self._origins[name]
            if target not in made:
                made = recipe.convert(map(self._read, recipe.sources))
            value = made[target].to(self._device)
            # Experts are nearly all of a layer, so each is widened only as it runs.
            is_widened = value.is_floating_point() and not self._architecture.is_stack(name)
            self._set(name, value.float() if is_widened else value)

    def _drop(self, names: Iterable[str]) -> None:
        absent = torch.full((), torch.nan, dtype=torch.float32, device=self._device)
        for name in names:
            self._set(name, absent.expand(self._shapes[name]))
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep the freed buffers resident.
