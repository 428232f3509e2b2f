// A block places a batch of slots. Then it reads each of their tokens once, and writes it to all
// that token's rows.
#include "moe/dispatch.h"

#include "common/pack.cuh"
#include "moe/placer.cuh"

namespace pf {
namespace {

constexpr int kThreads = Placer::kThreads, kBlocksPerSm = 2, kMostBlocksPerSm = 2 * kBlocksPerSm;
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
    const float factor = params.scaling.factor(expert);
    float scaled[In::kLength];
    PF_UNROLL
    for (int i = 0; i < In::kLength; ++i) scaled[i] = rounded_product(factor, values[i]);
    if (!params.scaling.to_int8) return bit_cast<Out>(Pack<Fp8, In::kLength>::round(scaled));
    uint32_t words[2] = {};
    PF_UNROLL
    for (int i = 0; i < In::kLength; ++i)
      words[i / 4] |= ExpertScaling::int8_code(scaled[i]) << i % 4 * 8;
    return Out{words[1]} << 32 | words[0];
  }
};

// The units of a row that one block of a team moves.
struct Slice {
  uint32_t row_units, first, size;
};

// The slots of a batch, by token. The first and the last token may have only some of theirs there.
class BatchTokens {
 public:
  PF_DEVICE BatchTokens(const Placer::Batch& batch, uint32_t first_slot, int size, int top_k)
      : batch_(batch), first_slot_(first_slot), size_(size), top_k_(top_k) {}

  PF_DEVICE uint32_t first() const { return first_slot_ / top_k_; }
  PF_DEVICE uint32_t count() const { return (first_slot_ + size_ - 1) / top_k_ - first() + 1; }

  // Calls `visit(expert, row)`.
  template <class Visit>
  PF_DEVICE void for_each_row(uint32_t token, Visit visit) const {
    const int own = token * top_k_ - first_slot_;
    for (int i = max(own, 0); i < min(own + top_k_, size_); ++i) {
      if (const int row = batch_.rows[i]; row >= 0) visit(batch_.experts[i], row);
    }
  }

 private:
  const Placer::Batch& batch_;
  const uint32_t first_slot_;
  const int size_, top_k_;
};

template <class Mover>
PF_DEVICE void move_rows(const DispatchParams& params, Slice slice, const BatchTokens& batch) {
  constexpr int kLoads = 4;
  const uint32_t first_token = batch.first(), num_items = batch.count() * slice.size;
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
      auto* column = static_cast<typename Mover::Out*>(params.out) + columns[load];
      batch.for_each_row(tokens[load], [&](int expert, uint32_t row) {
        column[uint64_t{slice.row_units} * row] = Mover::move(params, units[load], expert);
      });
    }
  }
}

PF_DEVICE void move_scales(const DispatchParams& params, uint32_t own, uint32_t team_size,
                           const BatchTokens& batch) {
  const uint32_t count = params.scales.count;
  PF_UNROLL_BY(1)
  for (uint32_t item = own; item < batch.count() * count; item += team_size) {
    const uint32_t token = batch.first() + item / count, column = item % count;
    const uint32_t scale = params.scales.read(token, column);
    batch.for_each_row(
        token, [&](int expert, int row) { params.write_scale(expert, row, column, scale); });
  }
}

// The blocks that move rows form teams, each of which takes a run of tokens.
struct Teams {
  uint32_t count, size;
};

struct Grid {
  uint32_t num_reporters, sm_count, widest_team;
  Teams full;  // if every token is live

  // Every block counts slots before it copies, so only large inputs get more than one an SM.
  PF_HD Teams teams_for(const DispatchParams& params, int num_tokens) const {
    const float bytes = static_cast<float>(num_tokens) * params.placement.top_k * params.row_bytes;
    const int per_sm =
        clamp<float>(ceilf(bytes / (sm_count * kBytesPerBlock)), 1, kMostBlocksPerSm);

    // In a full wave, a block would wait for a reporter's place.
    const int blocks = max<int>(1, sm_count * per_sm - (per_sm < kBlocksPerSm ? 0 : num_reporters));
    const uint32_t count = clamp(num_tokens, 1, blocks);
    return {count, min(widest_team, blocks / count)};
  }
};

template <class Mover>
PF_KERNEL(kThreads, kBlocksPerSm)
dispatch_kernel(const DispatchParams params, const Grid grid) {
  Placer placer(params.placement);
  if (blockIdx.x < grid.num_reporters) return placer.report(blockIdx.x, grid.num_reporters);

  const uint32_t num_blocks = gridDim.x - grid.num_reporters;
  Teams teams = grid.full;
  if (placer.num_live_tokens() < params.placement.num_tokens) {
    teams = grid.teams_for(params, placer.num_live_tokens());
    teams.size = min(teams.size, num_blocks);
    teams.count = min(teams.count, num_blocks / teams.size);
  }
  const uint32_t team_size = teams.size, index = blockIdx.x - grid.num_reporters,
                 member = index % team_size;
  if (index >= teams.count * team_size) return;
  const uint32_t row_units = params.row_bytes / sizeof(typename Mover::In),
                 each = round_up(ceil_div(row_units, team_size), 8),
                 first_unit = min(member * each, row_units);
  const Slice slice{row_units, first_unit, min(each, row_units - first_unit)};
  placer.place(index / team_size, teams.count, member == 0,
               [&](const Placer::Batch& slots, uint32_t first_slot, int size) {
                 const BatchTokens batch(slots, first_slot, size, params.placement.top_k);
                 move_rows<Mover>(params, slice, batch);
                 if (params.placement.of_rows.slots) return;
                 // The last threads go first, since a short row leaves them idle.
                 move_scales(params, (member + 1) * kThreads - 1 - thread_idx(),
                             team_size * kThreads, batch);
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
  const int count = params.scales.count - first;
  uint32_t scales[kScalesPerThread];
  PF_UNROLL
  for (int i = 0; i < kScalesPerThread; ++i)
    scales[i] = i < count ? params.scales.read(token, first + i) : 0;
  PF_UNROLL
  for (int i = 0; i < kScalesPerThread; ++i) {
    if (i < count) params.write_scale(expert, row, first + i, scales[i]);
  }
}

template <class Mover>
void launch_dispatch(const DispatchParams& params, Stream stream) {
  const Placement& placement = params.placement;
  Grid grid{.num_reporters = Placer::num_reporters(placement),
            .sm_count = static_cast<uint32_t>(runtime::sm_count()),
            .widest_team = max<uint32_t>(1, params.row_bytes / sizeof(typename Mover::In) / 128)};
  grid.full = grid.teams_for(params, placement.num_tokens);
  launch(dispatch_kernel<Mover>,
         {grid.num_reporters + grid.full.count * grid.full.size, kThreads,
          Placer::shared_bytes(placement)},
         stream, params, grid);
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
