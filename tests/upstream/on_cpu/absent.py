"""Empty modules for packages that FastDeploy imports, but a text server on one card never uses."""

from types import ModuleType

PACKAGES = (
    "aistudio_sdk",
    "cupy",
    "cv2",
    "datasets",
    "decord",
    "deep_ep",
    "deep_gemm",
    "etcd3",
    "modelscope",
    "moviepy",
    "omegaconf",
    "p2pstore",
    "paddleformers.trl",
    "sklearn",
    "triton",
    "fastdeploy.model_executor.ops.gpu.deep_gemm",
)


class Placeholder(type):
    """A class, since imports may derive from it or annotate with it. It has every attribute."""

    def __getattr__(cls, name):
        return placeholder(name)


def placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(name, (), {"__init__": lambda self, *args, **kwargs: None})


class Absent(ModuleType):
    def __getattr__(self, name):
        return placeholder(name)
