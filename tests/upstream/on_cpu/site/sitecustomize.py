"""With this folder on PYTHONPATH, the tree that FASTDEPLOY names runs on the CPU, workers too."""

import os

if os.environ.get("FASTDEPLOY"):
    from upstream import on_cpu

    on_cpu.install(os.environ["FASTDEPLOY"])
