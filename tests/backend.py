"""What this build, this Paddle and this machine offer."""

import paddle
import pytest

from paddle_fused._library import library

EMULATED = library.kernels.startswith("emulator")
HAS_GPU = bool(library.kernels) and not EMULATED and paddle.device.cuda.device_count() > 0
HAS_FP8 = hasattr(paddle, "float8_e4m3fn")

# Paddle 2.6 reports every error that passes through its own dispatch as a ValueError.
TYPE_ERRORS = (TypeError, ValueError) if paddle.__version__.startswith("2.") else TypeError

emulator_only = pytest.mark.skipif(not EMULATED, reason="only the emulator poisons fresh outputs")
