// A thread block holds a square of weights. Its lanes read along N, and each writes a run along K.
#include "quant/weight_blocks.h"

#include "common/launch.cuh"
#include "quant/store.cuh"

namespace pf {
namespace {

constexpr int kSide = WeightBlocksParams::kSide, kThreads = kSide * kSide / kRunLength;

PF_KERNEL(kThreads, 1)
weight_blocks_kernel(const WeightBlocksParams params) {
  const auto corner = params.corner_of(blockIdx.x);
  const int n = thread_idx() % kSide, k = thread_idx() / kSide * kRunLength;
  await_previous_kernel();
  float read[kRunLength];
  PF_UNROLL
  for (int i = 0; i < kRunLength; ++i)
    read[i] = params.weights[corner.weight + (k + i) * params.width + n];

  const auto values = Run<float>::round(read);
  Block block(reinterpret_cast<Block::Mailbox*>(shared_memory()));
  const BlockScale scale =
      params.scale_for(bit_cast<float>(block.reduce(values.largest_magnitude<false>(), Max{})));
  encode<FormatId::kFp8Token>(values, scale, true)
      .store(params.codes + corner.code + n * params.depth + k);
  if (thread_idx() == 0) params.scales[blockIdx.x] = bit_cast<float>(scale.bits);
}

}  // namespace

void run_gpu(const WeightBlocksParams& params, Stream stream) {
  launch(weight_blocks_kernel, {params.num_blocks(), kThreads, sizeof(Block::Mailbox)}, stream,
         params);
}

}  // namespace pf
