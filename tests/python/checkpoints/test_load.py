import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import ragtile
import torch
from checkpoints import assert_same_bytes, convert, run, values, weight, write_json, write_model
from published import FP8, GPT_OSS, MODELOPT, as_tensor, marked
from ragtile._checkpoints.readers.contents import Contents
from ragtile.checkpoints import Checkpoint
from safetensors.torch import save_file
from sources import add_files


def nvfp4_parts(q):
    return {"a.weight": q.data, "a.weight_scale": q.scales, "a.weight_scale_2": q.global_scale}


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu]
)
def test_block_fp8_with_its_scale_in_another_shard(tmp_path, dtype):
    q = ragtile.quantize(weight(576, 200), "fp8_128x128", pow2_scales=True)
    shards = {"a.weight": q.data}, {"a.weight_scale_inv": q.scales.to(dtype)}
    (loaded,) = ragtile.load(str(marked(tmp_path, FP8, *shards))).values()
    assert torch.equal(values(loaded), values(q))
    assert loaded.data.stride(0) % 16 == loaded.data.data_ptr() % 16 == 0


@pytest.mark.parametrize("place", ["config", "text_config", "own file", "tensor", "header", None])
def test_only_the_marker_tells_modelopt_from_comfyui(tmp_path, place):
    x = weight(128, 64)  # at this size, both have the same names and shapes
    layout = {"scale_layout": "swizzled", "nibble_order": "high_first"}
    q = ragtile.quantize(x, "nvfp4", **(layout if place in ("tensor", "header") else {}))
    tensors = nvfp4_parts(q) | {"a.input_scale": torch.tensor(0.5)}
    if place == "tensor":
        tensors["a.comfy_quant"] = as_tensor({"format": "nvfp4"})
    config = {"quantization_config": MODELOPT}
    folder = write_model(
        tmp_path / "model",
        tensors,
        config={"config": config, "text_config": {"text_config": config}}.get(place),
    )
    if place == "own file":
        write_json(folder / "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}})
    if place == "header":
        header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
        save_file(tensors, folder / "model.safetensors", header)

    for path in (folder, folder / "model.safetensors"):
        if place is None:
            with pytest.raises(ValueError, match=r"a\.weight_scale.* no marker says how"):
                ragtile.load(path)
        else:
            loaded = ragtile.load(path)
            assert loaded.keys() == {"a.weight", "a.input_scale"}
            assert torch.equal(values(loaded["a.weight"]), values(ragtile.quantize(x, "nvfp4")))


def test_block_fp8_experts_are_ready_for_the_gemm(tmp_path):
    experts = weight(3, 130, 200)
    convert(write_model(tmp_path / "in", {"experts.up": experts}), tmp_path / "out", "fp8_128x128")
    a, offs = ragtile.quantize(weight(9, 200), "fp8_1x128"), torch.tensor([2, 2, 9]).int()
    actual = ragtile.grouped_gemm(a, ragtile.load(tmp_path / "out")["experts.up"], offs)
    assert torch.equal(
        actual, ragtile.grouped_gemm(a, ragtile.quantize(experts, "fp8_128x128"), offs)
    )


def test_an_unquantized_model_is_returned_as_stored(tmp_path):
    tensors = {"a.weight": weight(3, 5), "logit_scale": torch.tensor(2.0), "n": torch.tensor(7)}
    loaded = ragtile.load(marked(tmp_path, None, tensors))
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert_same_bytes(loaded[name], tensor)


@pytest.mark.parametrize(
    ("marker", "changes", "message"),
    [
        (FP8, {"a.weight_global_scale": torch.ones(1)}, "a.weight_global_scale in .* no use for"),
        (MODELOPT, {"a.weight_scale": None}, "lacks 'a.weight_scale'"),
        (MODELOPT, {"a.weight_scale_2": None}, "lacks 'a.weight_scale_2'"),
        (MODELOPT, {"a.weight_scale": None, "a.weight_scale_2": None}, "lacks a scale of"),
        (MODELOPT, {"a.weight": torch.ones(4, 16)}, "a.weight in .* data is torch.float32"),
        (MODELOPT, {"a.weight": torch.ones(4, 8).byte()}, r"scales has shape \[4, 2\]"),
        (None, {"a.comfy_quant": torch.ones(3).byte()}, "a.comfy_quant is not valid JSON"),
        (None, {"a.comfy_quant": as_tensor({"format": "nvfp4", "orig_shape": 4})}, "orig_shape"),
        (GPT_OSS, {"a.weight": None, "up_proj_blocks": torch.ones(1)}, "lacks 'up_proj_scales'"),
    ],
)
def test_a_broken_weight_is_named(tmp_path, marker, changes, message):
    tensors = nvfp4_parts(ragtile.quantize(weight(4, 32), "nvfp4")) | changes
    folder = marked(tmp_path, marker, {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(ValueError, match=message):
        ragtile.load(folder)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"GGUF\x03\0\0\0", "is a GGUF file"),
        (b"PK\x03\x04", "but a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_another_kind_of_file_is_named(tmp_path, start, cause):
    (path := tmp_path / "model.safetensors").write_bytes(start + bytes(64))
    with pytest.raises(ValueError, match=cause):
        ragtile.load(path)


@pytest.mark.parametrize("name", ["model.Q4_K.gguf", "Q8_0/model-00001-of-00002.gguf"])
def test_a_folder_of_gguf_is_named(tmp_path, name):
    add_files(tmp_path, name, "README.md")
    with pytest.raises(FileNotFoundError, match="its weights are GGUF"):
        ragtile.load(tmp_path)


def test_an_adapter_has_tensors_but_is_not_a_model(tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    save_file({"a.lora_A.weight": weight(4, 32)}, folder / "adapter_model.safetensors")
    write_json(folder / "adapter_config.json", {"base_model_name_or_path": "owner/base"})
    assert ragtile.load(folder).keys() == {"a.lora_A.weight"}
    error = run(folder, tmp_path / "out", "nvfp4").stderr
    assert "is a PEFT adapter and not a model; use its base model, owner/base," in error


def assert_all_on(loaded, device):
    for value in loaded.values():
        is_quantized = isinstance(value, ragtile.Quantized)
        parts = (value.data, value.scales, value.global_scale) if is_quantized else (value,)
        assert {part.device.type for part in parts} == {device}


def test_the_result_is_on_the_device_that_is_asked_for(tmp_path, device):
    q, bias = ragtile.quantize(weight(4, 48), "nvfp4"), weight(4)
    folder = marked(tmp_path, MODELOPT, nvfp4_parts(q) | {"a.bias": bias})
    loaded = ragtile.load(folder, device=device)
    assert_all_on(loaded, device.type)
    assert loaded["a.weight"].data.stride(0) % 16 == 0
    assert torch.equal(values(loaded["a.weight"]).cpu(), values(q))
    assert torch.equal(loaded["a.bias"].cpu(), bias)

    headers = ragtile.load(folder, device="meta")
    assert_all_on(headers, "meta")
    assert [value.shape for value in headers.values()] == [(4,), (4, 48)]


def test_a_dtype_is_not_taken_for_a_device(tmp_path):
    with pytest.raises(TypeError, match=r"device is torch\.float16"):
        ragtile.load(marked(tmp_path, None, {"a": weight(4)}), device=torch.float16)


def test_threads_may_read_at_once(tmp_path):
    qs = [ragtile.quantize(weight(130, 200), "fp8_128x128") for _ in range(32)]
    data = {f"{n}.weight": q.data for n, q in enumerate(qs)}
    scales = {f"{n}.weight_scale_inv": q.scales for n, q in enumerate(qs)}
    checkpoint = Checkpoint(marked(tmp_path, FP8, data, scales))
    contents = Contents(checkpoint)
    with ThreadPoolExecutor(8) as pool:
        loaded = list(pool.map(contents.read, [*data] * 4))
    for actual, expected in zip(loaded, qs * 4, strict=True):
        assert torch.equal(values(actual), values(expected))
    assert contents.parts["0.weight"] == ["0.weight", "0.weight_scale_inv"]
