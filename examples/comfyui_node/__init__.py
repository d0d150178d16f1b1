"""Copy this folder into ComfyUI's custom_nodes. It adds no node; it only registers the backend."""

from ragtile.integrations.comfy_kitchen import register

register()

NODE_CLASS_MAPPINGS: dict[str, type] = {}
