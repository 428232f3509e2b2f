import os
from types import SimpleNamespace

_ON_DCU = "STAND_IN_ON_DCU" in os.environ
current_platform = SimpleNamespace(is_cuda=lambda: not _ON_DCU, is_dcu=lambda: _ON_DCU)
