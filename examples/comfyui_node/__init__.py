"""Copy this folder into ComfyUI's custom_nodes. It adds no node; it only registers the backend."""

import logging
import sys

try:
    from ragtile.integrations.comfy_kitchen import register
except ImportError as error:
    # ComfyUI often has a Python of its own, so say which one lacks the package.
    logging.getLogger("ragtile").error("ragtile is not active: %s, in %s", error, sys.executable)
    raise

register()

NODE_CLASS_MAPPINGS: dict[str, type] = {}
