// Each token gathers its own rows, so there are no atomics and the sum is in slot order. A warp
// takes some of a token's columns. Its lanes each look up one term of the sum, and then all load
// their columns of several terms at once. So a token waits for memory twice.
#include "moe/combine.h"

#include "common/collectives.cuh"
#include "common/launch.cuh"
#include "common/pack.cuh"

namespace pf {
namespace {

constexpr int kMaxThreads = 256;

// Padding that stays unwritten is spread over this many teams.
constexpr int64_t kMaxPaddedTeams = 4096;
constexpr int kPaddedTeamWarps = 4;    // few, since each looks through the team's padding
constexpr int kZeroedRunsPerWarp = 8;  // with fewer, to start the warps takes longer than the zeros

// A buffer larger than a prefill batch is sized for the worst case. A warp for each run of a
// padding token would spend its life waiting for the slots.
bool expects_padding(const CombineParams& params) {
  return params.num_tokens > (params.zero_padding ? 256 * runtime::sm_count() : kMaxPaddedTeams);
}

// Up to here the card has room for twice the warps, which each have half the arithmetic.
constexpr int kMaxHalvedWarpsPerSm = 4;

// A team of warps shares out a token's columns. It takes every `count`-th token.
struct Teams {
  int64_t count;
  IndexDivisor warps;
  bool look_for_padding;
};

// One lane's columns of a token's sum. Lanes past the row's end load its start, and store nothing.
template <class Values, bool kAligned>
class Sums {
  using T = typename Values::Element;

 public:
  static constexpr int kLength = Values::kLength;

  static constexpr int kRun = kLength * kWarpSize;  // a warp's columns

  PF_DEVICE Sums(int run, int width)
      : left_(width - run * kRun - lane_idx() * kLength), column_(left_ > 0 ? width - left_ : 0) {}

  PF_DEVICE uint32_t column() const { return column_; }

  // Zeros for a term that does not exist.
  PF_DEVICE Values load(const T* row, bool exists) const {
    if (!exists) return {};
    return kAligned ? Values::load(row + column_) : Values::load_some(row + column_, left_);
  }

  PF_DEVICE void add(const Values& values, float weight) {
    PF_UNROLL
    for (int i = 0; i < kLength; ++i) sums_[i] += weight * values[i];
  }

  PF_DEVICE void scale(float gain) {
    PF_UNROLL
    for (float& sum : sums_) sum = rounded_product(sum, gain);
  }

  PF_DEVICE Values load_addend(const CombineParams& params, int index, int64_t token) const {
    const auto* addend = static_cast<const T*>(index ? params.addends[1] : params.addends[0]);
    return load(addend ? addend + token * params.width : nullptr, addend);
  }

  PF_DEVICE void store(T* row) const {
    if (left_ > 0 && kAligned) Values::round(sums_).store(row + column_);
    if (left_ > 0 && !kAligned) Values::round(sums_).store_some(row + column_, left_);
  }

 private:
  const int left_;
  const uint32_t column_;
  float sums_[kLength] = {};
};

constexpr uint32_t kNoRow = ~0u;

// The calls of a decode step, with the usual types and no bias. Such a call is bound by the length
// of its path, so it has a kernel with no loop over terms and few branches.
bool is_plain(const CombineParams& params) {
  return params.slots.dtype == DType::kInt32 && !params.lengths && !params.bias.rows &&
         params.top_k <= 16 && params.num_rows <= INT32_MAX &&
         params.num_rows * params.width * size_of(params.dtype) / (kVectorBytes / 2) < kNoRow &&
         (!params.weights || params.weights.dtype == DType::kFloat) && !expects_padding(params);
}

constexpr int blocks_per_sm(int loads) {
  return loads <= 4 ? 6 : loads <= 8 ? 4 : loads <= 12 ? 3 : 2;
}

// A warp takes one run of columns.
template <class Values, int kMaxChoices, bool kAdds>
PF_KERNEL(kMaxThreads, blocks_per_sm(kMaxChoices + 2 * kAdds))
plain_combine_kernel(const CombineParams params, const Teams teams) {
  using T = typename Values::Element;
  const auto [token, run] = teams.warps.divide(grid_thread_idx() / kWarpSize);
  const uint32_t width = params.width, num_rows = params.num_rows;
  const bool has_choice = lane_idx() < params.top_k;
  const int32_t* slot =
      static_cast<const int32_t*>(params.slots.data) + params.slot_index(token, lane_idx());
  const float* weights = static_cast<const float*>(params.weights.data);
  const float* own_weight = weights + token * params.top_k + lane_idx();
  T* out = static_cast<T*>(params.out) + token * width;
  Sums<Values, true> sums(run, width);
  const auto* x = reinterpret_cast<const Values*>(static_cast<const T*>(params.x) + sums.column());
#if PF_PTX
  ptx::compute_now(x);  // or it is worked out again for each row
#endif
  warm_up(params);
  await_previous_kernel();
  if (token >= params.num_tokens) return;

  const uint32_t row = has_choice ? *slot : -1;
  float weight = has_choice && weights && !params.weights_by_row ? *own_weight : 1.0f;
  Values addends[2];
  PF_UNROLL
  for (int i = 0; i < 2 * kAdds; ++i) addends[i] = sums.load_addend(params, i, token);
  if (params.weights_by_row && row < num_rows) weight = weights[row];

  // In vectors, a row's offset takes one shuffle, and its address one instruction.
  const uint32_t offset = row < num_rows ? row * (width / Values::kLength) : kNoRow;
  Values values[kMaxChoices] = {};
  PF_UNROLL
  for (int i = 0; i < kMaxChoices; ++i) {
    if (const uint32_t from = shuffle(offset, i); from != kNoRow) values[i] = x[from];
  }
  float total = 0;
  PF_UNROLL
  for (int i = 0; i < kMaxChoices; ++i) {
    const float share = shuffle(row < num_rows ? weight : 0.0f, i);
    sums.add(values[i], share);
    total += share;
  }
  sums.scale(params.gain(total));
  PF_UNROLL
  for (int i = 0; i < 2 * kAdds; ++i) sums.add(addends[i], 1);
  if (ballot(row < num_rows) || params.zero_padding) sums.store(out);
}

// A row and its weight. With a bias, each choice has two terms: its row, and then its bias.
template <class T>
struct Term {
  const T* row = nullptr;
  float weight = 0;

  PF_DEVICE static Term of(const CombineParams& params, int64_t token, uint32_t index) {
    const int k = params.bias.rows ? index / 2 : index;
    if (k >= params.top_k) return {};
    const int64_t choice = token * params.top_k + k,
                  row = params.slots[params.slot_index(token, k)];
    const float weight = params.weight(choice, row);
    if (!params.holds(row)) return {nullptr, weight};
    if (!is_bias(params, index))
      return {static_cast<const T*>(params.x) + row * params.width, weight};
    const int64_t expert = params.bias.row_for(choice, k);
    return {expert < 0 ? nullptr : static_cast<const T*>(params.bias.rows) + expert * params.width,
            params.bias.is_weighted ? weight : 1.0f};
  }

  PF_DEVICE static bool is_bias(const CombineParams& params, uint32_t index) {
    return params.bias.rows && index % 2;
  }
};

// Adds the terms that exist, kBatch at a time. Returns the sum of the choices' weights.
template <int kBatch, class T, bool kAligned>
PF_DEVICE float add_terms(const CombineParams& params, int64_t token,
                          Sums<Vector<T>, kAligned>& sums) {
  const uint32_t num_choices = params.num_choices(token), doubles = params.bias.rows != nullptr;
  float total = 0;

  // The first terms are looked up while their number loads.
  PF_UNROLL_BY(1)
  for (uint32_t first = 0; first == 0 || first >> doubles < num_choices; first += kWarpSize) {
    const Term<T> term = Term<T>::of(params, token, first + lane_idx());
    PF_UNROLL_BY(1)
    for (LaneMask left = ballot(term.row && (first + lane_idx()) >> doubles < num_choices); left;) {
      const int count = count_lanes(left);
      int lanes[kBatch];
      Vector<T> values[kBatch];
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i, left &= left - 1) {
        lanes[i] = first_lane(left) % uint32_t{kWarpSize};
        values[i] = sums.load(shuffle(term.row, lanes[i]), i < count);
      }
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float weight = shuffle(i < count ? term.weight : 0.0f, lanes[i]);
        sums.add(values[i], weight);
        total += Term<T>::is_bias(params, lanes[i]) ? 0.0f : weight;
      }
    }
  }
  return total;
}

PF_DEVICE bool has_any_row(const CombineParams& params, int64_t token) {
  constexpr int kLoads = 4;
  bool found = false;
  for_each_spread(0, params.num_choices(token), kLoads, [&](int first) {
    int64_t rows[kLoads];
    params.slots.gather<kLoads>(params.slot_index(token, first), params.slot_step(),
                                params.num_choices(token) - first, rows);
    PF_UNROLL
    for (const int64_t row : rows) found |= params.holds(row);
  });
  return found;
}

// A lane looks at each of the team's tokens, so padding costs only the reading of its slots.
template <class T, bool kAligned>
PF_KERNEL(kMaxThreads, 3)
combine_kernel(const CombineParams params, const Teams teams) {
  const auto [team, warp] = teams.warps.divide(grid_thread_idx() / kWarpSize);
  const int64_t own = team + lane_idx() * teams.count;
  warm_up(params);
  await_previous_kernel();
  const bool exists = team < teams.count && own < params.num_tokens;
  const LaneMask live = ballot(exists && (!teams.look_for_padding || has_any_row(params, own)));
  PF_UNROLL_BY(1)
  for (LaneMask left = params.zero_padding ? ballot(exists) : live; left; left &= left - 1) {
    const bool is_live = live >> first_lane(left) & 1;
    const int64_t token = team + first_lane(left) * teams.count;
    const int num_runs = ceil_div(params.width, Sums<Vector<T>, kAligned>::kRun);
    for_each_spread(warp, num_runs, teams.warps.value(), [&](int run) {
      Sums<Vector<T>, kAligned> sums(run, params.width);
      const float total = is_live ? add_terms<kAligned ? 8 : 1>(params, token, sums) : 0.0f;
      sums.scale(params.gain(total));
      for_each_spread(0, params.addends[0] ? 2 : 0, 1,
                      [&](int i) { sums.add(sums.load_addend(params, i, token), 1); });
      sums.store(static_cast<T*>(params.out) + token * params.width);
    });
  }
}

template <class Values, bool kAdds = false>
void (*plain_kernel_for(const CombineParams& params))(CombineParams, Teams) {
  if (!kAdds && params.addends[0]) return plain_kernel_for<Values, true>(params);
  const int top_k = params.top_k;
  return top_k <= 2    ? plain_combine_kernel<Values, 2, kAdds>
         : top_k <= 4  ? plain_combine_kernel<Values, 4, kAdds>
         : top_k <= 6  ? plain_combine_kernel<Values, 6, kAdds>
         : top_k <= 8  ? plain_combine_kernel<Values, 8, kAdds>
         : top_k <= 10 ? plain_combine_kernel<Values, 10, kAdds>
                       : plain_combine_kernel<Values, 16, kAdds>;
}

template <class T>
void launch_combine(const CombineParams& params, Stream stream) {
  const auto launch_teams = [&](auto kernel, int64_t count, int64_t warps) {
    // Small blocks spread few tokens over the SMs, and large ones are quicker to launch.
    const int64_t all = count * warps * kWarpSize;
    const int threads = all < runtime::sm_count() * 16384 ? kMaxThreads / 2 : kMaxThreads;
    launch(kernel, {ceil_div(all, threads), threads}, stream, params,
           Teams{count, IndexDivisor(warps), !params.zero_padding || expects_padding(params)});
  };
  const int64_t tokens = params.num_tokens,
                runs = ceil_div(params.width, Sums<Vector<T>, true>::kRun);
  const bool is_aligned_everywhere =
      params.width % kVectorLength<T> == 0 && is_aligned(params.x, kVectorBytes) &&
      is_aligned(params.bias.rows, kVectorBytes) && is_aligned(params.addends[0], kVectorBytes) &&
      is_aligned(params.addends[1], kVectorBytes);
  if constexpr (sizeof(T) > 1) {
    if (is_aligned_everywhere && is_plain(params)) {
      if (tokens * runs > kMaxHalvedWarpsPerSm * runtime::sm_count())
        return launch_teams(plain_kernel_for<Vector<T>>(params), tokens, runs);
      using Halves = Pack<T, kVectorLength<T> / 2>;
      return launch_teams(plain_kernel_for<Halves>(params), tokens,
                          ceil_div(params.width, Sums<Halves, true>::kRun));
    }
  }

  const auto kernel = is_aligned_everywhere ? combine_kernel<T, true> : combine_kernel<T, false>;
  if (!expects_padding(params)) return launch_teams(kernel, tokens, runs);
  if (params.zero_padding) return launch_teams(kernel, tokens, ceil_div(runs, kZeroedRunsPerWarp));
  launch_teams(kernel, max(kMaxPaddedTeams, ceil_div(tokens, kWarpSize)),
               min<int64_t>(runs, kPaddedTeamWarps));
}

}  // namespace

void run_gpu(const CombineParams& params, Stream stream) {
  if (params.dtype == DType::kFp8) return launch_combine<Fp8>(params, stream);
  dispatch_float_on_host(params.dtype,
                         [&](auto type) { launch_combine<decltype(type)>(params, stream); });
}

}  // namespace pf
