"""Trains a small mixture-of-experts language model twice, in BF16 and with ragtile's FP8.

The model reads bytes. Its text is by default Python's language reference, which comes with Python.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics

import ragtile
import torch
import typer
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HEADS, LAYERS, CONTEXT = 128, 4, 2, 64
EXPERTS, TOP_K, EXPERT_WIDTH = 8, 2, 256
BATCH, MICRO_BATCHES = 16, 2


def random_weights(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(EXPERTS, rows, columns).uniform_(-1, 1) / math.sqrt(columns))


def bf16_product(x: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    # Most CPUs multiply BF16 slowly, so there the same values are held in FP32.
    dtype = torch.bfloat16 if x.is_cuda else torch.float32
    x, weight = (tensor.bfloat16().to(dtype) for tensor in (x, weight))
    return functional.grouped_mm(x, weight.mT, offs=offs).bfloat16().to(dtype)


class Experts(nn.Module):
    """In BF16, multiplied by PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up = random_weights(2 * EXPERT_WIDTH, WIDTH)
        self.down = random_weights(WIDTH, EXPERT_WIDTH)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts, order = ids.flatten().sort(stable=True)
        every_expert = torch.arange(EXPERTS, device=x.device)
        offs = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
        gate, up = bf16_product(x[order // TOP_K], self.gate_up, offs).chunk(2, -1)
        rows = bf16_product(functional.silu(gate) * up, self.down, offs)[order.argsort()]
        return (rows.unflatten(0, (-1, TOP_K)) * weights[..., None]).sum(1)


class Fp8Experts(Experts):
    """The same parameters, through ragtile."""

    def cache_weights(self) -> None:
        self.caches = ragtile.WeightCache(self.gate_up), ragtile.WeightCache(self.down)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return ragtile.moe(x, *self.caches, ids, weights)


class Block(nn.Module):
    def __init__(self, experts: type[Experts]) -> None:
        super().__init__()
        self.attention_norm, self.expert_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = experts()

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.project(heads.transpose(1, 2).flatten(2))

    def route(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).softmax(-1).topk(TOP_K)
        return self.experts(x, ids, weights)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x))
        return x + self.route(self.expert_norm(x).flatten(0, 1)).view_as(x)


class Model(nn.Module):
    def __init__(self, experts: type[Experts]) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block(experts) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
            logits = self.head(self.blocks(self.embed(windows[:, :-1]) + self.positions))
            return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def cache_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, Fp8Experts):
                module.cache_weights()


def train(experts: type[Experts], text: Tensor, steps: int, seed: int) -> tuple[list[float], float]:
    """Each step's loss, and the final loss on the last tenth of the text, which is held out."""
    torch.manual_seed(seed)
    model = Model(experts).to(text.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / 20 + 0.05, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    cut = len(text) * 9 // 10
    windows = text[:cut].unfold(0, CONTEXT + 1, 1)
    losses = []
    for _ in range(steps):
        model.cache_weights()  # once for all micro-batches
        total = 0.0
        for batch in torch.randint(len(windows), (MICRO_BATCHES, BATCH)):
            loss = model(windows[batch]) / MICRO_BATCHES
            loss.backward()
            total += loss.item()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(total)
    model.cache_weights()
    with torch.no_grad():
        return losses, model(text[cut:].unfold(0, CONTEXT + 1, CONTEXT)[:1024]).item()


def main(
    text: Path | None = None, steps: int = 600, seed: int = 0, plot: Path = Path("losses.png")
) -> None:
    """Trains on a GPU, or else on the CPU, and draws both losses in --plot."""
    has_gpu = ragtile.gemm_kernels("cuda") is not None
    device = "cuda" if has_gpu else "cpu"
    content = text.read_bytes() if text else "".join(topics.values()).encode()
    if len(content) < 20 * CONTEXT:
        raise typer.BadParameter(f"--text has {len(content)} bytes; it needs {20 * CONTEXT}")
    tokens = torch.tensor(list(content), device=device)

    figure = Figure(layout="constrained", figsize=(7, 3.5))
    axes = figure.subplots()
    finals = []
    for name, experts in {"BF16": Experts, "FP8": Fp8Experts}.items():
        losses, final = train(experts, tokens, steps, seed)
        print(f"{name} on {device}: held-out loss {final:.4f}")
        axes.plot(losses, label=name, linewidth=0.8)
        finals.append(final)
    print(f"FP8 differs by {finals[1] / finals[0] - 1:+.2%}")
    axes.set(xlabel="step", ylabel="training loss (nats a byte)")
    axes.legend()
    figure.savefig(plot, dpi=100)


if __name__ == "__main__":
    typer.run(main)
