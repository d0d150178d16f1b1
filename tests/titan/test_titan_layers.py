"""The override on subclasses of torchtitan's `GroupedLinear`."""

import pytest
import torch
from ragtile.integrations.torchtitan import fp8_experts
from ranks import one_rank, weight_quantizations, whole, world_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.lora import get_lora_grouped_linear
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear
from torchtitan.quantization.mxfp8.experts import _get_mxfp8_grouped_linear_cls

SIZES = {"group_size": 2, "in_features": 128, "out_features": 72, "num_linears": 2}


@pytest.mark.parametrize(
    "config",
    [
        GptOssGroupedLinear.Config(**SIZES),
        get_lora_grouped_linear(GroupedLinear).Config(**SIZES, rank=16, alpha=16.0),
    ],
    ids=["biases", "LoRA"],
)
def test_what_a_subclass_adds_is_kept_and_not_quantized(config):
    torch.manual_seed(0)
    stock, ours = config.build(), fp8_experts(config).build()
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(stock.state_dict())
    x, offs = torch.randn(64, 128).bfloat16(), torch.tensor([32, 64], dtype=torch.int32)

    def results(layer):
        y = layer(x, offs).float()
        y.square().sum().backward()
        return y, *(whole(each.grad) for each in layer.parameters() if each.requires_grad)

    with one_rank(torch.device("cpu")), weight_quantizations() as shapes:
        pairs = zip(results(fully_shard(ours, mesh=world_mesh())), results(stock), strict=True)
        for value, expected in pairs:
            assert 0 < (value - expected).norm() < 0.07 * expected.norm()
    assert shapes == [[2, 144, 128]]


def test_experts_that_are_quantized_already_are_refused():
    with pytest.raises(ValueError, match="MXFP8GroupedLinear is quantized already"):
        fp8_experts(_get_mxfp8_grouped_linear_cls(GroupedLinear).Config(**SIZES))
