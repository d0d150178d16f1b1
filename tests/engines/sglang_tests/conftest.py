import importlib.machinery
import os
import sys

os.environ.update(RAGTILE_SGLANG="1", SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")


class _NoKernels:
    """Stands in for the compiled `sgl_kernel`: every name imports, and raises if it is called."""

    def find_spec(self, name, path, target=None):
        # SGLang has a fallback for the scalar types, which it uses as it is imported.
        if name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def find(name):
            def kernel(*args, **kwargs):
                raise NotImplementedError(f"{module.__name__}.{name} is not installed")

            if name.startswith("__"):
                raise AttributeError(name)
            return kernel

        module.__getattr__ = find


sys.meta_path.append(_NoKernels())
