"""torchtitan's own Qwen3-MoE recipe, shrunk."""

import os
from unittest import mock

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import ConcatThenSplitPackingConfig, SingleDatasetConfig
from torchtitan.components.data.sources import IndexedJsonlSource
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.qwen3 import flavors
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

LAYERS, EXPERTS, STEPS, MICRO_BATCHES, TOKENS = 2, 4, 8, 2, 128


def _tiny(expert_parallel_degree):
    sizes = {"n_layers": LAYERS, "n_heads": 2, "n_kv_heads": 1, "moe_hidden_dim": 128}
    sizes |= {"num_experts": EXPERTS, "top_k": 2}
    build = flavors._build_qwen3_moe_layers
    with mock.patch.object(flavors, build.__name__, lambda **stock: build(**stock | sizes)):
        parallelism = ParallelismConfig(expert_parallel_degree=expert_parallel_degree)
        config = qwen3_moe_debug(TOKENS // 4, parallelism=parallelism)
    config.model.local_compile_regions = []
    config.hf_assets_path = assets = os.environ["TITAN_ASSETS"]
    texts = IndexedJsonlSource.Config(patterns=(f"{assets}/texts.jsonl",))
    dataset = SingleDatasetConfig(source=texts, processor=TextProcessor.Config())
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=dataset)
    config.optim.optimizer.optimizers[0].lr = 2e-3
    config.training.steps, config.training.disable_cuda_graphs = STEPS, True
    config.training.num_tokens_per_train_step = (
        MICRO_BATCHES * TOKENS * int(os.environ["WORLD_SIZE"])
    )
    config.checkpointer = CheckpointManager.Config(interval=STEPS // 2)
    config.debug.seed = 0
    return config


def fsdp():
    return _tiny(1)


def expert_parallel():
    return _tiny(2)
