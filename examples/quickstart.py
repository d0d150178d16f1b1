"""Quantizes rows and weights, and multiplies ragged groups: on a GPU, or else on the CPU."""

import ragtile
import torch

has_gpu = ragtile.gemm_kernels("cuda") is not None
device = "cuda" if has_gpu else "cpu"

sizes = [300, 0, 17, 683]
x = torch.randn(sum(sizes), 1024, dtype=torch.bfloat16, device=device)
w = torch.randn(len(sizes), 512, 1024, dtype=torch.bfloat16, device=device)
offs = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)

a = ragtile.quantize(x, "fp8_1x128")
b = ragtile.quantize(w, "fp8_128x128")
y = ragtile.grouped_gemm(a, b, offs)

exact = torch.cat([rows @ w[g].float().T for g, rows in enumerate(x.float().split(sizes))])
errors = (y - exact).norm(dim=1) / exact.norm(dim=1)
print(f"Multiplied groups of {sizes} rows on {device}, giving {y.dtype} {list(y.shape)}.")
print(f"FP8 left the worst row {errors.max():.1%} off the unquantized product.")
