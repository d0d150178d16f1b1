"""Whole jobs as a user of transformers writes them, with and without ragtile."""

import functools
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from ragtile._bench.problems.jobs import Job, Model
from ragtile._checkpoints.choices import Choices
from ragtile._checkpoints.convert import Conversion
from ragtile.checkpoints import Checkpoint
from ragtile.integrations import transformers as integration
from ragtile.integrations.transformers._architecture import described

_NEW_TOKENS = 64
_PROMPT = 32
_FORMAT = "nvfp4"


class _Scratch:
    """A folder that lasts as long as this object. `TemporaryDirectory` would warn as it goes."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self.path)


class Files:
    """A model in BF16 and converted, in a temporary folder."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.device, self._folder = device, _Scratch()
        self.original, self._converted = self._folder.path / "bf16", self._folder.path / _FORMAT
        self._words = model.config["vocab_size"]
        config = transformers.AutoConfig.for_model(**model.config)
        with device:
            made = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        made.save_pretrained(self.original)

    def tokens(self, rows: int, length: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self._words, (rows, length), generator=generator).to(self.device)

    def _convert_to(self, destination: Path) -> None:
        choices, source = Choices(_FORMAT, {}, "nearest", True, [], []), Checkpoint(self.original)
        Conversion(source, described, choices, None, destination, self.device).write(lambda _: None)

    def convert(self) -> object:
        """What `ragtile quantize` does once Python has started. Dropping the result deletes it."""
        result = _Scratch()
        self._convert_to(result.path / _FORMAT)
        return result

    def stock(self, **options: Any) -> Any:
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(self.original, device_map=self.device, **options)

    def quantized(self) -> Any:
        return integration.from_pretrained(self.original, format=_FORMAT, device_map=self.device)

    def converted(self) -> Any:
        if not self._converted.exists():
            self._convert_to(self._converted)
        return integration.from_pretrained(self._converted, device_map=self.device)

    def trained_in_fp8(self) -> Any:
        integration.register()
        model = self.stock(experts_implementation="ragtile")
        integration.cache_weights(model)
        return model


def _with_adapters(model: Any) -> Any:
    config = peft.LoraConfig(
        r=16,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def _training_step(model: Any, tokens: Tensor) -> Callable[[], None]:
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def loader(job: Job, files: Files, with_ragtile: bool) -> Callable[[], Any]:
    """Gives the model that the job uses or makes."""
    ours = {"load-format": files.quantized, "train": files.trained_in_fp8}
    return ours.get(job.kind, files.converted) if with_ragtile else files.stock


def work(job: Job, files: Files, load: Callable[[], Any]) -> Callable[[], object]:
    if job.kind == "convert":
        return files.convert
    if job.kind.startswith("load"):
        return load
    if job.rows:
        model = _with_adapters(load()) if job.kind == "lora" else load()
        return _training_step(model, files.tokens(job.rows, job.model.sequence))
    return functools.partial(
        load().generate,
        files.tokens(1, _PROMPT),
        min_new_tokens=_NEW_TOKENS,
        max_new_tokens=_NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
        cache_implementation="static" if job.kind == "generate-static" else None,
    )
