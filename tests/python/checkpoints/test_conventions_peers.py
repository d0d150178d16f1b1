"""Conventions that are checked against libraries which the tests have anyway."""

import pytest
import ragtile
import torch
from checkpoints import quantized_names, stored, write_model
from int4_writers import marker_of, random_int4, tensors_of
from published import FP8, PER_ROW, PER_TENSOR, assert_decodes_to, compressed, marked, sample

transformers = pytest.importorskip("transformers")
converters = pytest.importorskip("compressed_tensors.entrypoints.convert")


def test_deepseek_v4_has_the_values_that_transformers_reads(tmp_path):
    config = transformers.AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=128,
        hidden_size=256,
        moe_intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        head_dim=128,
        q_lora_rank=128,
        o_lora_rank=128,
        o_groups=2,
        n_routed_experts=3,
        num_experts_per_tok=2,
    )
    original = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    original.save_pretrained(tmp_path / "in")
    tensors = stored(tmp_path / "in")
    layers = ("wq_a", "wq_b", "wo_a", "wo_b", "w1", "w2", "w3")
    chosen = [name for name in tensors if name.endswith(tuple(f".{x}.weight" for x in layers))]
    for name in chosen:
        is_routed = ".experts." in name
        bits, block = (4, (1, 32)) if is_routed else (8, (128, 128))
        w = sample(tensors[name].shape, bits, block, torch.float8_e8m0fnu)
        tensors[name] = w.data.view(torch.int8) if is_routed else w.data
        tensors[name.removesuffix("weight") + "scale"] = w.scales
    marker = FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}
    settings = original.config.to_dict() | {"quantization_config": marker}
    folder = write_model(tmp_path / "model", tensors, config=settings)

    ours = ragtile.load(folder)
    theirs = type(original).from_pretrained(
        folder, quantization_config=transformers.FineGrainedFP8Config(**marker, dequantize=True)
    )

    assert len(chosen) == 4 + 3 + 3 * 3
    assert quantized_names(ours) == set(chosen)
    ours |= {name: ragtile.dequantize(ours[name]) for name in chosen}
    expected = type(original).from_pretrained(None, config=original.config, state_dict=ours)
    for name, parameter in expected.named_parameters():
        assert torch.equal(theirs.get_parameter(name), parameter), name


def tiny_moe(folder):
    """Its tensors, with a layer for each expert, and its settings."""
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", **sizes, num_experts=3, num_experts_per_tok=2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tensors = stored(folder)
    for name in [name for name in tensors if ".experts." in name]:
        w = sample(tensors[name].shape, 8, (1, 32), torch.uint8)
        tensors |= {name: w.data, f"{name}_scale": w.scales}
    return tensors, config.to_dict() | {"quantization_config": FP8}


def moved(tensors, place):
    return {name.replace("mlp.experts", place): own.clone() for name, own in tensors.items()}


def logits(folder, tensors, settings):
    from ragtile.integrations.transformers import from_pretrained

    model = from_pretrained(write_model(folder, tensors, config=settings))
    return model(torch.arange(8)[None]).logits


@pytest.mark.parametrize("place", ["experts", "moe.experts", "mlp.moe.experts"])
def test_experts_are_found_anywhere_in_their_block(tmp_path, place):
    tensors, settings = tiny_moe(tmp_path / "plain")
    expected = logits(tmp_path / "usual", tensors, settings)
    assert torch.equal(logits(tmp_path / "moved", moved(tensors, place), settings), expected)


def test_each_expert_may_have_gate_and_up_in_one_layer(tmp_path):
    tensors, settings = tiny_moe(tmp_path / "plain")
    expected = logits(tmp_path / "usual", tensors, settings)
    for gate in [name for name in tensors if ".gate_proj" in name]:
        halves = [tensors.pop(name) for name in (gate, gate.replace("gate_", "up_"))]
        tensors[gate.replace("gate_", "gate_up_")] = torch.cat(halves)
    assert torch.equal(logits(tmp_path / "fused", tensors, settings), expected)


def test_of_two_sets_of_experts_neither_is_guessed(tmp_path):
    tensors, settings = tiny_moe(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"either .*a\.experts.* or .*b\.experts.* could belong"):
        logits(
            tmp_path / "two", moved(tensors, "a.experts") | moved(tensors, "b.experts"), settings
        )


@pytest.mark.parametrize("block", [(128, 128), PER_ROW, PER_TENSOR])
def test_experts_that_compressed_tensors_packed_into_stacks(tmp_path, block):
    tensors, expected = {}, {"gate": [], "up": []}
    for expert in range(3):
        for half, matrices in expected.items():
            w, name = (
                sample((96, 256), 8, block, torch.float32),
                f"mlp.experts.{expert}.{half}_proj",
            )
            scales = w.scales[0] if block == PER_TENSOR else w.scales
            tensors |= {f"{name}.weight": w.data, f"{name}.weight_scale": scales}
            matrices.append(w.values)
    folder = marked(tmp_path, compressed("float-quantized", type="float", num_bits=8), tensors)
    packer = converters.MoEExpertPacker.from_pretrained(folder)
    converters.convert_checkpoint(folder, tmp_path / "packed", packer, max_workers=1, device="cpu")

    loaded = ragtile.load(tmp_path / "packed")["mlp.experts.gate_up_proj.weight"]

    joined = torch.cat([torch.stack(matrices) for matrices in expected.values()], 1)
    assert_decodes_to(loaded, "fp8_1x128", joined)


def test_int4_experts_that_compressed_tensors_packed_into_stacks(tmp_path):
    tensors, expected = {}, []
    for expert in range(3):
        halves = {half: random_int4((24, 96)) for half in ("gate", "up")}
        for half, q in halves.items():
            tensors |= tensors_of("compressed-tensors", f"mlp.experts.{expert}.{half}_proj", q)
        expected.append(torch.cat([q.values for q in halves.values()]))
    folder = marked(tmp_path, marker_of("compressed-tensors"), tensors)
    packer = converters.MoEExpertPacker.from_pretrained(folder)
    converters.convert_checkpoint(folder, tmp_path / "packed", packer, max_workers=1, device="cpu")
    loaded = ragtile.load(tmp_path / "packed")["mlp.experts.gate_up_proj.weight"]
    assert_decodes_to(loaded, "int4_g32", torch.stack(expected))
