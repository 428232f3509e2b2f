from types import SimpleNamespace

from fastdeploy.setting import ON_DCU

current_platform = SimpleNamespace(is_cuda=lambda: not ON_DCU, is_dcu=lambda: ON_DCU)
