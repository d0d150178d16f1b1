"""Runs the Python of vLLM's CUDA wheel on its CPU platform. PyPI has no wheel for the CPU."""


def platform():
    return "vllm.platforms.cpu.CpuPlatform"
