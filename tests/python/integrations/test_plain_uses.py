"""What other code does to a plain model works on a quantized one."""

import copy
import json

import peft
import pytest
import ragtile
import torch
import transformers
from checkpoints import convert, stored, values, weight, write_json
from lora import error, lora_config
from ragtile.integrations.transformers import from_pretrained
from safetensors.torch import save_file
from sweep import decoded_model
from tiny_models import logits, tiny_model, typical_error
from transformers.modeling_layers import MtpModel


@pytest.fixture
def with_quantized_head(tmp_path, device):
    """Ours, and a plain model with the same values."""
    tiny_model("llama").save_pretrained(tmp_path / "in")
    convert(tmp_path / "in", tmp_path / "out", "nvfp4 --include lm_head")
    model = from_pretrained(tmp_path / "out", device_map=device)
    return model, decoded_model(type(model), tmp_path / "in", tmp_path / "out").to(device)


@pytest.mark.parametrize(
    ("kind", "format"),
    [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("llama4_text", "fp8_128x128")],
)
def test_weights_are_counted_and_not_bytes(tmp_path, kind, format):
    (plain := tiny_model(kind)).save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, format=format)
    for options in ({}, {"exclude_embeddings": True}, {"only_trainable": True}):
        assert model.num_parameters(**options) == plain.num_parameters(**options)
    assert model.model.num_parameters() == plain.model.num_parameters()
    ours, stock = (peft.get_peft_model(each, lora_config()) for each in (model, plain))
    assert ours.get_nb_trainable_parameters() == stock.get_nb_trainable_parameters()


class FusedLoss(torch.autograd.Function):
    """As in TRL, it never calls the head, and it takes the vocabulary in slices."""

    @staticmethod
    def forward(ctx, hidden, head):
        ctx.save_for_backward(hidden, head)
        return sum((hidden @ head[start : start + 32].T).square().sum() for start in (0, 32, 64))

    @staticmethod
    def backward(ctx, dy):
        hidden, head = ctx.saved_tensors
        return 2 * dy * torch.nn.functional.linear(hidden, head) @ head.float(), None


def test_a_fused_loss_takes_a_quantized_head(with_quantized_head, device):
    hidden = torch.randn(5, 128, device=device, requires_grad=True)
    heads = [model.get_output_embeddings().weight for model in with_quantized_head]
    ours, stock = (torch.autograd.grad(FusedLoss.apply(hidden, head), hidden)[0] for head in heads)
    assert error(ours, stock) < 1e-5


def test_a_layers_weight_is_still_a_quantized(with_quantized_head, tmp_path):
    ours, plain = (model.lm_head.weight for model in with_quantized_head)
    torch.save(ours, tmp_path / "w.pt")
    for each in (ours, copy.deepcopy(ours), torch.load(tmp_path / "w.pt", weights_only=False)):
        assert (each.format, each.data.dtype, each.nbytes) == ("nvfp4", torch.uint8, 96 * 72 + 4)
        assert torch.equal(values(each), plain)
    x = torch.randn(3, 128, device=plain.device)
    assert torch.equal(ragtile.linear(x, ours), with_quantized_head[0].lm_head(x))
    assert torch.equal(ragtile.nn.QuantizedLinear(ours)(x), ragtile.linear(x, ours))
    assert torch.equal(values(ours.to("cpu")), plain.cpu())
    assert torch.equal(values(ragtile.stack([ours, ours]))[1], plain)
    with torch.inference_mode():
        assert torch.equal(ours.T, plain.T)
    for write in (lambda: ours.mul_(2), lambda: ours.__setitem__(0, 1)):
        with pytest.raises(TypeError, match="changes a quantized weight in place"):
            write()


@pytest.mark.parametrize("size", [88, 104])
def test_a_quantized_head_is_resized_and_saved(with_quantized_head, tmp_path, size):
    model, plain = with_quantized_head
    model.resize_token_embeddings(96)
    assert isinstance(model.lm_head, ragtile.nn.QuantizedLinear)
    model.resize_token_embeddings(size)
    assert logits(model).shape[1] == size
    assert typical_error(logits(model)[:, :80], logits(plain)[:, :80]) < 0.03
    model.save_pretrained(tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device_map=model.device)
    assert torch.equal(logits(again), logits(model))
    assert "lm_head" in again.config.quantization_config.to_dict()["ignore"]


@pytest.mark.parametrize("wanted", [True, False])
def test_preparing_for_kbit_training_turns_on_checkpointing(with_quantized_head, wanted):
    model = peft.prepare_model_for_kbit_training(with_quantized_head[0], wanted)
    model, calls = peft.get_peft_model(model, lora_config(target_parameters=None)).train(), []
    model.get_base_model().model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    ids = torch.arange(16, device=model.device)[None]
    model(ids, labels=ids, use_cache=False).loss.backward()
    assert len(calls) == 1 + wanted
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)


def test_the_draft_layer_has_its_scales_and_needs_no_files(tmp_path, monkeypatch):
    """transformers looks for GLM-4.5's draft in layer 92, unless it is told another."""
    kind = transformers.Glm4MoeForCausalLM
    monkeypatch.setattr(kind, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"])
    tiny_model("glm4_moe", num_nextn_predict_layers=1).save_pretrained(source := tmp_path / "in")
    tensors = stored(source)
    tensors |= {
        n.replace("layers.1.", "layers.2."): t * 2 for n, t in tensors.items() if "layers.1." in n
    }
    tensors |= {
        f"model.layers.2.{n}.weight": torch.ones(128)
        for n in ("enorm", "hnorm", "shared_head.norm")
    }
    save_file(
        tensors | {"model.layers.2.eh_proj.weight": weight(128, 256)}, source / "model.safetensors"
    )
    convert(source, out := tmp_path / "out", "nvfp4")
    model = from_pretrained(out)
    decoded = {
        n: values(w) if isinstance(w, ragtile.Quantized) else w
        for n, w in ragtile.load(out).items()
    }
    save_file(decoded, source / "model.safetensors")
    (out / "model.safetensors").unlink()

    ours, stock = (
        MtpModel.from_pretrained(m).layers.state_dict()
        for m in (model, kind.from_pretrained(source))
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    prompt, options = torch.arange(3, 11)[None], {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(
        model.generate(prompt, use_mtp=True, **options), model.generate(prompt, **options)
    )


def test_a_publishers_own_type_that_names_a_stock_class(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    expected = logits(from_pretrained(tmp_path, format="mxfp8"))
    own = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.Config"}}
    write_json(tmp_path / "config.json", json.loads((tmp_path / "config.json").read_text()) | own)
    model = from_pretrained(tmp_path, format="mxfp8", attn_implementation="sdpa", use_cache=False)
    assert not model.config.use_cache
    assert torch.equal(logits(model), expected)


def test_deepseek_v4_runs_in_bf16(tmp_path):
    tiny_model("deepseek_v4").save_pretrained(tmp_path)
    options = {"format": "mxfp8", "exclude": "compressor"}
    wide, narrow = (
        from_pretrained(tmp_path, dtype=d, **options) for d in (torch.float32, torch.bfloat16)
    )
    assert typical_error(logits(narrow), logits(wide)) < 0.05
