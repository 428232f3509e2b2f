"""What the GPU code does on cards that we lack: real compilers, and a mock of the runtime."""

import shutil

import pytest
from processes import compile_program, run

pytestmark = pytest.mark.host

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_hipcc = pytest.mark.skipif(not shutil.which("hipcc"), reason="needs hipcc")

PRINT_LAUNCH_ATTRIBUTES = """
#include <cstdio>

cudaError_t first_device(int* id) {
  *id = 0;
  return cudaSuccess;
}
cudaError_t built_for_sm_90(cudaFuncAttributes* attributes, const void*) {
  attributes->ptxVersion = 90;
  return cudaSuccess;
}
cudaError_t print_attributes(const cudaLaunchConfig_t* config, const void*, void**) {
  std::printf("%u", config->numAttrs);
  return cudaSuccess;
}
#define cudaGetDevice first_device
#define cudaFuncGetAttributes built_for_sm_90
#define cudaLaunchKernelExC print_attributes
#include "common/platform.cuh"

int main() { pf::runtime::launch(static_cast<const void*>(nullptr), {1, 1}, nullptr, nullptr); }
"""


@pytest.fixture(scope="module")
def print_launch_attributes(tmp_path_factory):
    source = tmp_path_factory.mktemp("launch") / "launch.cu"
    return compile_program(source, PRINT_LAUNCH_ATTRIBUTES, "nvcc")


@needs_nvcc
@pytest.mark.parametrize(
    "ours, fastdeploys, starts_early",
    [(None, None, 1), ("", "", 1), (1, 1, 1), (0, None, 0), (None, 0, 0), (0, 1, 0), (1, 0, 0)],
)
def test_either_setting_turns_dependent_launch_off(
    print_launch_attributes, ours, fastdeploys, starts_early
):
    printed = run(
        print_launch_attributes, cwd="/", PADDLE_FUSED_PDL=ours, FD_ENABLE_PDL=fastdeploys
    )
    assert int(printed) == starts_early


ROUND_TO_FP8 = """
#include "common/pack.cuh"
__global__ void narrow(const float* from, pf::Fp8* to) {
  pf::Pack<pf::Fp8, 4>::round(from).store(to);
}
"""


@needs_nvcc
@pytest.mark.parametrize("target, has_instruction", [(86, False), (89, True)])
def test_fp8_is_rounded_by_one_instruction_from_sm_89(tmp_path, target, has_instruction):
    flags = "-ptx", f"-arch=sm_{target}", "--expt-relaxed-constexpr"
    listing = compile_program(tmp_path / "narrow.cu", ROUND_TO_FP8, "nvcc", *flags)
    assert ("e4m3x2" in listing.read_text()) == has_instruction


LAUNCH_ON_EACH_CARD = """
#include <cstdio>
#include "common/platform.cuh"

int card;
hipError_t hipGetDevice(int* id) {
  *id = card;
  return hipSuccess;
}
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int id) {
  *value = attribute != hipDeviceAttributeWarpSize ? 0 : id == 1 ? 32 : 64;
  return hipSuccess;
}
hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t) {
  std::puts("launched");
  return hipSuccess;
}
int main() {
  for (int id : {0, 1, 1, 0}) {
    card = id;
    try {
      pf::runtime::launch(static_cast<const void*>(nullptr), {1, 1}, nullptr, nullptr);
    } catch (const std::runtime_error& error) {
      std::puts(error.what());
    }
  }
}
"""


@needs_hipcc
def test_an_amd_card_with_32_lanes_is_refused_at_every_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")
    source = tmp_path / "launch.cu"
    program = compile_program(source, LAUNCH_ON_EACH_CARD, "hipcc", "--offload-arch=gfx906")
    refusal = "GPU 1 has wavefronts of 32 lanes, and paddle_fused's kernels need 64"
    assert run(program, cwd="/").splitlines() == ["launched", refusal, refusal, "launched"]
