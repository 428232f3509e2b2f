// One kernel for every gated activation. A thread takes a few columns of one row; template
// parameters say which rows there are, which columns those are, and what happens to them.
#include "activation/columns.cuh"
#include "activation/rows.cuh"

namespace pf {
namespace {

constexpr int kThreads = 256;

// What a thread holds between its loads and its stores.
template <class Columns>
struct Item {
  using T = typename Columns::Element;
  static constexpr int kCount = Columns::kCount;

  const GatedParams& params;
  Columns columns;
  RowPosition position;
  int64_t index_in_row;
  bool writes;

  PF_DEVICE int64_t row() const { return position.expert * params.rows.capacity + position.row; }

  PF_DEVICE void load(float* g, float* u) const {
    const int64_t offset = row() * params.row_stride;
    const T* g_row = static_cast<const T*>(params.g) + offset;
    if (params.u) {
      columns.load_both(g_row, static_cast<const T*>(params.u) + offset, params.interleaved, g, u);
    } else {
      columns.load(g_row, g);
      PF_UNROLL
      for (int i = 0; i < kCount; ++i) u[i] = 1.0f;
    }
  }
};

template <class ColumnsT>
struct Forward {
  using Columns = ColumnsT;
  using T = typename Columns::Element;
  static constexpr int kCount = Columns::kCount, kItemsPerGroup = 1, kBlocksPerSm = 5;

  PF_DEVICE static void run(const Item<Columns>& item) {
    const GatedParams& params = item.params;
    if (!item.writes) return;

    float g[kCount], u[kCount], out[kCount] = {};
    if (item.position.live) {
      item.load(g, u);
      dispatch_gate(params.gate.activation, [&](auto kind) {
        PF_UNROLL
        for (int i = 0; i < kCount; ++i)
          out[i] = params.gate.forward<decltype(kind)::value>(g[i], u[i]);
      });
    }
    item.columns.store(static_cast<T*>(params.out) + item.row() * params.width, out);
  }
};

template <class ColumnsT>
struct Backward {
  using Columns = ColumnsT;
  using T = typename Columns::Element;
  static constexpr int kCount = Columns::kCount, kItemsPerGroup = 1, kBlocksPerSm = 4;

  PF_DEVICE static void run(const Item<Columns>& item) {
    const GatedParams& params = item.params;
    if (!item.writes) return;

    float g[kCount], u[kCount], d_out[kCount], d_g[kCount] = {}, d_u[kCount] = {};
    if (item.position.live) {
      item.columns.load(static_cast<const T*>(params.d_out) + item.row() * params.width, d_out);
      item.load(g, u);
      dispatch_gate(params.gate.activation, [&](auto kind) {
        PF_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const GateGradient gradient =
              params.gate.backward<decltype(kind)::value>(g[i], u[i], d_out[i]);
          d_g[i] = gradient.d_g, d_u[i] = gradient.d_u;
        }
      });
    }

    const int64_t offset = item.row() * params.row_stride;
    T* d_g_row = static_cast<T*>(params.d_g) + offset;
    if (!params.d_u) return item.columns.store(d_g_row, d_g);
    item.columns.store_both(d_g_row, static_cast<T*>(params.d_u) + offset, params.interleaved, d_g,
                            d_u);
  }
};

// Eight lanes own a block of 128 values and store 16 bytes each.
template <class T>
struct Quantize {
  static constexpr int kCount = 16, kItemsPerGroup = kQuantBlock / kCount, kBlocksPerSm = 4;
  using Columns = AdjacentColumns<T, kCount, true>;

  PF_DEVICE static void run(const Item<Columns>& item) {
    const GatedParams& params = item.params;

    float g[kCount], u[kCount], out[kCount] = {};
    if (item.position.live && item.columns.has(0)) {
      item.load(g, u);
      dispatch_quantized_gate(params.gate.activation, [&](auto kind) {
        constexpr Activation kKind = decltype(kind)::value;
        PF_UNROLL
        for (int i = 0; i < kCount; ++i) out[i] = params.gate.forward<kKind>(g[i], u[i]);
        // Rounding to T here makes the fused op equal to the two separate ones.
        if (kKind != Activation::kIdentity) Pack<T, kCount>::round(out).widen(out);
      });
    }

    // Columns past the end were read as 0, which every gate maps to 0 or, at worst, NaN.
    float largest = 0.0f;
    PF_UNROLL
    for (int i = 0; i < kCount; ++i) largest = max(fabsf(out[i]), largest);
    const BlockScale scale =
        params.quantizer.scale_for(group_reduce(largest, kItemsPerGroup, Max{}));
    if (!item.writes) return;

    PF_UNROLL
    for (int i = 0; i < kCount; ++i) out[i] = scale.apply(out[i]);
    item.columns.store(static_cast<Fp8*>(params.out) + item.row() * params.width, out);
    if (lane_idx() % kItemsPerGroup == 0) {
      const uint64_t block = static_cast<uint64_t>(item.index_in_row) / kItemsPerGroup;
      params.quantizer.store(item.position.expert, item.position.row, block,
                             item.position.live ? scale.bits : 0);
    }
  }
};

template <class Step, class RowSet>
PF_KERNEL(kThreads, Step::kBlocksPerSm)
gated_kernel(const GatedParams params, const IndexDivisor items_per_row,
             const IndexDivisor capacity) {
  await_previous_kernel();
  const RowSet rows(params.rows, capacity);
  const int64_t num_items = rows.size() * items_per_row.value();

  // Whole warps stay in the loop, because quantising shuffles.
  for (int64_t index = grid_thread_idx(); index - lane_idx() < num_items;
       index += num_grid_threads()) {
    const auto [row, index_in_row] = items_per_row.divide(index);
    const bool exists = index < num_items;
    const RowPosition position = exists ? rows[row] : RowPosition{};
    const typename Step::Columns columns(params, index_in_row, items_per_row.value());
    Step::run({params, columns, position, index_in_row,
               position.live || (exists && params.rows.zero_padding)});
  }

  if (Step::kItemsPerGroup > 1 && params.quantizer.spare_rows) {
    const int64_t num_columns = params.rows.num_experts * params.quantizer.num_words();
    for (int64_t column = grid_thread_idx(); column < num_columns; column += num_grid_threads()) {
      params.quantizer.clear_spare_rows(column, params.rows.capacity);
    }
  }
}

template <class Step>
void launch_gated(const GatedParams& params, Stream stream) {
  const Rows& rows = params.rows;
  const IndexDivisor capacity(rows.capacity);
  const IndexDivisor items_per_row(
      round_up(ceil_div(params.width, Step::kCount), Step::kItemsPerGroup));
  const int64_t blocks =
      blocks_for(rows.num_experts * rows.capacity * items_per_row.value(), kThreads);

  // Only the device knows how many rows are live, so one resident wave of blocks shares them.
  if constexpr (!std::is_same_v<Step, Backward<typename Step::Columns>>) {
    if (LiveRows::suits(rows)) {
      const int64_t wave = min<int64_t>(blocks, runtime::sm_count() * Step::kBlocksPerSm);
      return launch(gated_kernel<Step, LiveRows>, {wave, kThreads, LiveRows::shared_bytes(rows)},
                    stream, params, items_per_row, capacity);
    }
  }
  launch(gated_kernel<Step, AllRows>, {blocks, kThreads}, stream, params, items_per_row, capacity);
}

// Both halves, every row and every tensor must start on a vector boundary.
bool allows_vectors(const GatedParams& params) {
  const auto aligned = [](const void* pointer) { return is_aligned(pointer, kVectorBytes); };
  return params.width * size_of(params.dtype) % kVectorBytes == 0 && aligned(params.g) &&
         aligned(params.out) && aligned(params.d_out) && aligned(params.d_g) &&
         (params.interleaved || (aligned(params.u) && aligned(params.d_u)));
}

template <template <class> class Step, class T>
void launch_with_best_columns(const GatedParams& params, Stream stream) {
  if (allows_vectors(params)) return launch_gated<Step<VectorColumns<T>>>(params, stream);
  launch_gated<Step<StridedColumns<T>>>(params, stream);
}

}  // namespace

void run_gpu(const GatedParams& params, Stream stream) {
  if (params.width == 0) return;
  dispatch_float_on_host(params.dtype, [&](auto type) {
    using T = decltype(type);
    if (params.pass == Pass::kForward) launch_with_best_columns<Forward, T>(params, stream);
    if (params.pass == Pass::kBackward) launch_with_best_columns<Backward, T>(params, stream);
    if (params.pass == Pass::kQuantize) launch_gated<Quantize<T>>(params, stream);
  });
}

}  // namespace pf
