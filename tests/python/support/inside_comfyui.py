"""What the tests do with ComfyUI's code. Only the process of `comfyui_process` imports this."""

import asyncio
import logging.handlers
from unittest import mock

import comfy.model_detection
import comfy.ops
import comfy.sample
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from safetensors.torch import save_file


def _build(name, options, operations):
    kind = getattr(comfy.supported_models, name)
    config = kind(kind.unet_config | options)
    config.custom_operations = operations
    config.set_inference_dtype(torch.float32, None)
    # Stable Audio loads its conditioners as it is built.
    with mock.patch.object(torch.nn.Module, "load_state_dict"):
        return config.get_model({}).diffusion_model


def describe(name, options):
    """A model's shapes, and the weights for which ComfyUI would apply scales in every format."""
    operations = comfy.ops.mixed_precision_ops()
    network = _build(name, options, operations)  # These linear layers allocate no weights.
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    linear = {
        f"{layer}.weight": (module.out_features, module.in_features)
        for layer, module in network.named_modules()
        if isinstance(module, operations.Linear)
    }
    shapes = {key: tuple(value.shape) for key, value in tensors.items()} | linear
    prefix = "core." if name == "PixelDiTT2I" else ""  # as in its published files
    return {prefix + key: shape for key, shape in shapes.items()}, {prefix + key for key in linear}


def detect(shapes):
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return comfy.model_detection.detect_unet_config(tensors, "")


def save_random_model(name, options, path, prefix):
    torch.manual_seed(0)
    tensors = _build(name, options, comfy.ops.disable_weight_init).state_dict()
    for key, tensor in tensors.items():
        if tensor.dim() > 1:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
        else:
            tensor.normal_(mean=0 if key.endswith("bias") else 1, std=0.1)
    save_file({prefix + key: tensor.bfloat16() for key, tensor in tensors.items()}, path)


def flux_names_in_diffusers(options):
    """For each of diffusers' names, ComfyUI's name and the rows there, if not all."""
    return {
        theirs: (ours, None) if isinstance(ours, str) else ours[:2]
        for theirs, ours in comfy.utils.flux_to_diffusers(options).items()
    }


@torch.inference_mode()  # as ComfyUI runs a workflow
def sample(path, is_checkpoint, latent_shape, text_width, pooled_width):
    """Two steps from fixed noise. Also gives the model's kind and its quantized layers' formats."""
    if is_checkpoint:
        model, *_ = comfy.sd.load_checkpoint_guess_config(
            str(path), output_vae=False, output_clip=False
        )
    else:
        model = comfy.sd.load_diffusion_model(str(path))
    torch.manual_seed(0)
    prompt = [[torch.randn(1, 8, text_width), {"pooled_output": torch.randn(1, pooled_width)}]]
    noise, latent = torch.randn(latent_shape), torch.zeros(latent_shape)
    samples = comfy.sample.sample(
        model, noise, 2, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True
    )
    formats = {
        f"{layer}.weight": module.quant_format
        for layer, module in model.model.diffusion_model.named_modules()
        if hasattr(module, "quant_format")
    }
    return samples.numpy(), type(model.model.model_config).__name__, formats


def sample_with_node(folder, *arguments):
    """ComfyUI's log from loading the node, the samples, and the calls to ragtile's decoders."""
    import nodes
    import ragtile
    from comfy_kitchen.registry import registry

    log = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger().addHandler(log)
    logging.getLogger().setLevel(logging.INFO)  # ComfyUI's default
    assert asyncio.run(nodes.load_custom_node(str(folder)))
    logging.getLogger().removeHandler(log)
    try:
        with mock.patch.object(ragtile, "dequantize", wraps=ragtile.dequantize) as dequantize:
            samples, *_ = sample(*arguments)
    finally:
        registry.disable("ragtile")  # The other tests want ComfyUI's own decoders.
    return [record.getMessage() for record in log.buffer], samples, dequantize.call_count
