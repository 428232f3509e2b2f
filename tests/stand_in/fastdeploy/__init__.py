"""A stand-in for FastDeploy's LLM server: its module paths, how each module finds its ops, and
those ops in NumPy, quirks included. `setting.py` chooses the revision and the platform."""

__version__ = "Unknown"


def __getattr__(name):
    if name.startswith("__") or name in ("envs", "setting", "platforms", "plugins", "worker"):
        raise AttributeError(name)
    print(f"fastdeploy has no {name}")
