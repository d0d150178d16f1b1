"""Models' folders, laid out as people publish them."""

from checkpoints import weight, write_json
from safetensors.torch import save_file

DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"


def add_files(folder, *names):
    """Each file holds its own name, so reading one as weights fails."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def write_pipeline(folder, denoiser="transformer"):
    """Returns the files that the pipeline needs. It also has a copy of itself in one file."""
    others = ["vae/config.json", f"vae/{DIFFUSERS_WEIGHTS}", "text_encoder/pytorch_model.bin"]
    add_files(folder, *others, "tokenizer/vocab.json")
    listed = {name: ["library", "Class"] for name in (denoiser, "vae", "text_encoder", "tokenizer")}
    absent = {"transformer": [None, None], "_class_name": "Pipeline", "force_zeros": True}
    write_json(folder / "model_index.json", absent | listed)
    (folder / denoiser).mkdir()
    write_json(folder / denoiser / "config.json", {"width": 32})
    save_file({"to_q.weight": weight(4, 32)}, folder / denoiser / DIFFUSERS_WEIGHTS)
    needed = files_in(folder)
    add_files(folder, "all-in-one.safetensors", "vae/diffusion_pytorch_model.bin")
    add_files(folder, f"{denoiser}/diffusion_pytorch_model.fp16.safetensors")
    return needed
