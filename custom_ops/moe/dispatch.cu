// A block places a batch of slots. Then it reads each of their tokens once, and writes it to all
// that token's rows.
#include "moe/dispatch.h"

#include "common/pack.cuh"
#include "moe/placer.cuh"

namespace pf {
namespace {

constexpr int kThreads = Placer::kThreads, kBlocksPerSm = 2;
constexpr int64_t kBytesPerBlock = 224 * 1024;
constexpr int kScalesPerThread = 4;

// A mover says in what units a row is read and written.
template <class Unit>
struct Copy {
  using In = Unit;
  using Out = Unit;

  PF_DEVICE static Out move(const DispatchParams&, const In& unit, int) { return unit; }
};

template <class T>
struct ScaleForExpert {
  using In = Vector<T>;
  using Out = uint64_t;

  PF_DEVICE static Out move(const DispatchParams& params, const In& values, int expert) {
    uint64_t codes = 0;
    PF_UNROLL
    for (int i = 0; i < In::kLength; ++i)
      codes |= uint64_t{params.scaling.code(values[i], expert)} << 8 * i;
    return codes;
  }
};

// The units of a row that one block of a team moves.
struct Slice {
  uint32_t row_units, first, size;
};

template <class Mover>
PF_DEVICE void move_rows(const DispatchParams& params, Slice slice, const Placer::Batch& batch,
                         uint32_t first_slot, int size) {
  constexpr int kLoads = 4;
  const int top_k = params.placement.top_k, first_token = first_slot / top_k;
  const uint32_t num_items = ((first_slot + size - 1) / top_k - first_token + 1) * slice.size;
  for (uint32_t base = thread_idx(); base < num_items; base += kLoads * kThreads) {
    typename Mover::In units[kLoads];
    uint32_t tokens[kLoads], columns[kLoads];
    PF_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      const uint32_t item = base + load * kThreads;
      tokens[load] = first_token + item / slice.size;
      columns[load] = slice.first + item % slice.size;
      if (item < num_items)
        units[load] = static_cast<const typename Mover::In*>(
            params.x)[uint64_t{tokens[load]} * slice.row_units + columns[load]];
    }
    PF_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      if (base + load * kThreads >= num_items) break;
      const int own = tokens[load] * top_k - first_slot;
      auto* column = static_cast<typename Mover::Out*>(params.out) + columns[load];
      for (int i = max(own, 0); i < min(own + top_k, size); ++i) {
        if (const int row = batch.rows[i]; row >= 0)
          column[uint64_t{slice.row_units} * static_cast<uint32_t>(row)] =
              Mover::move(params, units[load], batch.experts[i]);
      }
    }
  }
}

// Neighbouring threads take what lies together.
PF_DEVICE void move_scales(const DispatchParams& params, uint32_t own, uint32_t team_size,
                           const Placer::Batch& batch, uint32_t first_slot, uint32_t size) {
  const uint32_t count = params.scales.count;
  const bool by_column = params.scales.layout == ScaleLayout::kColumnMajor;
  for (uint32_t item = own; item < size * count; item += team_size) {
    const uint32_t inner = by_column ? size : count, outer = item / inner, rest = item % inner;
    const uint32_t i = by_column ? rest : outer;
    if (batch.rows[i] >= 0)
      params.copy_scale((first_slot + i) / params.placement.top_k, batch.experts[i], batch.rows[i],
                        by_column ? outer : rest);
  }
}

template <class Mover>
PF_KERNEL(kThreads, kBlocksPerSm)
dispatch_kernel(const DispatchParams params, const uint32_t num_reporters,
                const uint32_t team_size) {
  Placer placer(params.placement);
  if (blockIdx.x < num_reporters) return placer.report(blockIdx.x, num_reporters);

  const uint32_t index = blockIdx.x - num_reporters, member = index % team_size;
  const uint32_t row_units = params.row_bytes / sizeof(typename Mover::In),
                 each = round_up(ceil_div(row_units, team_size), 8),
                 first_unit = min(member * each, row_units);
  const Slice slice{row_units, first_unit, min(each, row_units - first_unit)};
  placer.place(index / team_size, (gridDim.x - num_reporters) / team_size, member == 0,
               [&](const Placer::Batch& batch, uint32_t first_slot, int size) {
                 move_rows<Mover>(params, slice, batch, first_slot, size);
                 if (params.placement.of_rows.slots) return;
                 move_scales(params, member * kThreads + thread_idx(), team_size * kThreads, batch,
                             first_slot, size);
               });
}

// Moves the scales afterwards, in the order of their memory. A block takes a tile's rows.
PF_KERNEL(kThreads, 4)
gather_scales_kernel(const DispatchParams params, const SmallDivisor blocks_per_tile) {
  const Placement& placement = params.placement;
  const auto [tile, part] = blocks_per_tile.divide(blockIdx.x);
  const uint32_t own = thread_idx() % kTileRows,
                 row =
                     tile * kTileRows + (params.scales.to.swizzled ? own % 4 * 32 + own / 4 : own);
  await_previous_kernel();
  if (row >= static_cast<uint32_t>(placement.num_rows)) return;
  const uint32_t slot = placement.of_rows.slots[row];
  if (slot == static_cast<uint32_t>(placement.num_slots())) return;

  const int token = slot / placement.top_k,
            expert = placement.has_capacity() ? row / placement.capacity : 0;
  const int first = (part * kThreads + thread_idx()) / kTileRows * kScalesPerThread;
  for_each_spread(first, min(first + kScalesPerThread, params.scales.count), 1,
                  [&](int column) { params.copy_scale(token, expert, row, column); });
}

template <class Mover>
void launch_dispatch(const DispatchParams& params, Stream stream) {
  // Every block counts slots before it copies, so only large inputs get more than one an SM.
  const Placement& placement = params.placement;
  const uint32_t reporters = Placer::num_reporters(placement);
  const int64_t bytes_per_sm = placement.num_slots() * params.row_bytes / runtime::sm_count();
  const int per_sm = clamp<int64_t>(ceil_div(bytes_per_sm, kBytesPerBlock), 1, 8);
  // In a full wave, a block would wait for a reporter's place.
  const int blocks =
      max<int>(1, runtime::sm_count() * per_sm - (per_sm < kBlocksPerSm ? 0 : reporters));
  const int teams = clamp(placement.num_tokens, 1, blocks);
  const uint32_t team_size =
      clamp<int64_t>(params.row_bytes / sizeof(typename Mover::In) / 128, 1, blocks / teams);
  launch(dispatch_kernel<Mover>,
         {reporters + teams * team_size, kThreads, Placer::shared_bytes(placement)}, stream, params,
         reporters, team_size);
  if (!placement.of_rows.slots) return;

  const int64_t per_tile = ceil_div(params.scales.count, kThreads / kTileRows * kScalesPerThread);
  launch(gather_scales_kernel,
         {ceil_div<int64_t>(placement.num_rows, kTileRows) * per_tile, kThreads}, stream, params,
         SmallDivisor(per_tile));
}

}  // namespace

void run_gpu(const DispatchParams& params, Stream stream) {
  fill_zeros(params.out, params.cleared_bytes, stream);
  fill_zeros(params.scales.to.data, params.scales.cleared_bytes, stream);
  count_chunks(params.placement, stream);

  if (params.scaling.scales) {
    return params.scaling.dtype == DType::kHalf
               ? launch_dispatch<ScaleForExpert<Half>>(params, stream)
               : launch_dispatch<ScaleForExpert<BFloat16>>(params, stream);
  }
  const auto fits = [&](size_t unit) {
    return params.row_bytes % unit == 0 && is_aligned(params.x, unit);
  };
  if (fits(kVectorBytes)) return launch_dispatch<Copy<Vector<float>>>(params, stream);
  if (fits(2)) return launch_dispatch<Copy<uint16_t>>(params, stream);
  launch_dispatch<Copy<uint8_t>>(params, stream);
}

}  // namespace pf
