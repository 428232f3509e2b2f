// A decode step in one launch. A slot's row depends on the choices of all other tokens, and to wait
// for another block's would cost as much as a launch. So every cluster routes all tokens, a warp
// for each. Then a block places one token, whose row it has held in registers from the start.
//
// Such a call is bound by the length of its path, and the GEMMs around it push its code out of L2.
// So it does without the Placer's loops: a thread has one expert, and a lane one choice.
#include "moe/route_and_dispatch.h"

#include "common/cluster.cuh"
#include "moe/held_row.cuh"
#include "moe/placer.cuh"
#include "moe/route_warp.cuh"

namespace pf {
namespace {

constexpr int kThreads = HeldRow::kThreads, kWarps = kThreads / kWarpSize;
constexpr int kLargestCluster = 8;
constexpr int kBytesPerBlock = 16 * 1024;  // of a token's rows, where there are SMs to spare

template <class Kind, class Chooser>
struct Way {
  static bool suits(const RouteParams& params) {
    return Kind::is(params) && Chooser::suits(params);
  }

  PF_DEVICE static bool route(RouteParams params, int token) {
    Kind::pin(params);
    return TokenRouter<Chooser>(params, token, nullptr).run();
  }
};

// One kernel holds all ways to route, since the rest of it is far longer than any of them.
template <class... All>
struct Ways {
  // Past the last, if none suits.
  static int first_for(const RouteParams& params) {
    int index = 0;
    static_cast<void>(((All::suits(params) || (++index, false)) || ...));
    return index;
  }

  // Says whether the token is done.
  PF_DEVICE static bool route(int chosen, const RouteParams& params, int token) {
    int index = 0;
    bool is_done = false;
    static_cast<void>(((index++ == chosen && (is_done = All::route(params, token), true)) || ...));
    return is_done;
  }
};

using Common = CommonRouters<DType::kFloat>;
using Routing = Ways<Way<Common::Softmax, Wide<4>>, Way<Common::Softmax, Wide<16>>,
                     Way<Common::WholeSoftmax, Wide<4>>, Way<Common::WholeSoftmax, Wide<16>>,
                     Way<Common::BiasedSoftmax, Wide<2>>, Way<Common::BiasedSoftmax, Wide<4>>,
                     Way<Common::BiasedSigmoid, Wide<8>>, Way<Common::BiasedSigmoid, Wide<12>>,
                     Way<Common::GroupedSigmoid, Wide<8>>, Way<AnyRouter, Wide<4>>,
                     Way<AnyRouter, Wide<8>>, Way<AnyRouter, Wide<16>>>;

struct Plan {
  int way, cluster;
  uint32_t num_reporters;
  SmallDivisor team;  // the blocks that share out a token's choices
  HeldRow::Layout row;

  // Byte offsets in shared memory, after the `Shared`: the ids and the weights that this block
  // chooses, its warps' workspaces, and each slot's expert on this rank.
  int ids = 0, weights = 0, workspace = 0, experts = 0;
};

struct Shared {
  Block::Mailbox mailbox;
  uint32_t earlier[kThreads], totals[kThreads];  // each expert's slots: before the token, and all
};

template <class T>
PF_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}

// What a lane knows of one slot of the token that its warp has routed.
struct Choice {
  int slot = -1;
  int64_t id = 0;
  float weight = 0;
};

PF_DEVICE Choice route_token(RouteParams route, const Plan& plan, int first_token, int token) {
  const int skipped = first_token * route.top_k, slot = token * route.top_k + lane_idx();
  int64_t* ids = shared_at<int64_t>(plan.ids - skipped * int{sizeof(int64_t)});
  route.ids = {ids};
  route.weights = shared_at<float>(plan.weights - skipped * int{sizeof(float)});
  if (!Routing::route(plan.way, route, token)) route_again(route, token, plan.workspace / 4);
  sync_warp();
  return lane_idx() < route.top_k ? Choice{slot, ids[slot], route.weights[slot]} : Choice{};
}

// Counts each expert's slots, and those of them that come before `first_slot`.
PF_DEVICE void count_slots(Shared& shared, const int16_t* experts, int num_slots, int first_slot) {
  for_each_spread(thread_idx(), num_slots, kThreads, [&](int slot) {
    const int expert = experts[slot];
    if (expert >= 0) atomicAdd(&shared.totals[expert], 1u);
    if (expert >= 0 && slot < first_slot) atomicAdd(&shared.earlier[expert], 1u);
  });
  __syncthreads();
}

// The rows of this thread's expert. A thread past the last has none, where the rows end.
PF_DEVICE ExpertRows own_rows(const Placement& placement, uint32_t wanted, Block& block) {
  const int expert = min(thread_idx(), placement.num_experts);
  if (placement.has_capacity()) {
    const uint32_t room = thread_idx() < placement.num_experts ? placement.capacity : 0;
    return {static_cast<uint32_t>(expert * placement.capacity), room, min(wanted, room)};
  }
  const uint32_t room = placement.blocks_in(wanted) * placement.align.value();
  return {block.scan(room).before, room, wanted};
}

PF_DEVICE void report(const Placement& placement, uint32_t num_reporters, Shared& shared,
                      Block& block) {
  const uint32_t wanted = shared.totals[thread_idx()];
  const ExpertRows rows = own_rows(placement, wanted, block);
  if (placement.of_rows) {
    placement.record_padding(thread_idx(), rows, blockIdx.x, num_reporters);
    const uint32_t end = block.reduce(rows.first + rows.room, Max{});
    placement.record_padding(-1, placement.rows_after(end), blockIdx.x * kThreads + thread_idx(),
                             num_reporters * kThreads);
  }
  if (blockIdx.x > 0) return;
  if (thread_idx() < placement.num_experts) placement.record_expert(thread_idx(), rows);
  const uint32_t dropped = placement.has_capacity() ? block.reduce(wanted - rows.count, Sum{}) : 0,
                 largest = placement.of_experts.largest_count ? block.reduce(rows.count, Max{}) : 0;
  if (thread_idx() == kThreads - 1)
    placement.record_totals(rows.first + rows.room, dropped, largest);
}

// The row of this lane's choice, or -1. Only given ids can name an expert twice.
PF_DEVICE int row_of(const Placement& placement, int expert, bool may_repeat, Shared& shared,
                     Block& block) {
  if (!placement.has_capacity()) {
    shared.earlier[thread_idx()] += own_rows(placement, shared.totals[thread_idx()], block).first;
    __syncthreads();
  }
  int place = shared.earlier[max(expert, 0)];
  for_each_spread(0, may_repeat ? placement.top_k : 0, 1,
                  [&](int k) { place += shuffle(expert, k) == expert && k < lane_idx(); });
  if (expert < 0 || !placement.has_capacity()) return expert < 0 ? -1 : place;
  return place < placement.capacity ? expert * placement.capacity + place : -1;
}

PF_KERNEL(kThreads, 2)
route_and_dispatch_kernel(const RouteAndDispatchParams params, const Plan plan) {
  const RouteParams& route = params.route;
  const Placement& placement = params.dispatch.placement;
  const int num_tokens = placement.num_tokens, top_k = placement.top_k;
  const bool reports = blockIdx.x < plan.num_reporters;
  const auto [token, member] = plan.team.divide(reports ? 0 : blockIdx.x - plan.num_reporters);
  const bool moves = !reports && static_cast<int>(token) < num_tokens;
  const Cluster cluster(nullptr, blockIdx.x & (plan.cluster - 1), plan.cluster);

  Shared& shared = *shared_at<Shared>(0);
  int16_t* experts = shared_at<int16_t>(plan.experts);
  Block block(&shared.mailbox);
  shared.earlier[thread_idx()] = shared.totals[thread_idx()] = 0;
  if (cluster.has_others()) announce_start();
  warm_up(params, plan);
  await_previous_kernel();
  HeldRow held(params, plan.row, moves ? token : 0);

  // The last warps go first, since a short row leaves them idle.
  const int first_token = cluster.rank() * kWarps,
            own_token = first_token + kWarps - 1 - warp_idx();
  const Choice choice =
      own_token < num_tokens ? route_token(route, plan, first_token, own_token) : Choice{};
  if (cluster.has_others()) await_starts();
  if (choice.slot >= 0) {
    const int16_t expert = placement.local_expert(choice.id);
    if (!cluster.has_others()) experts[choice.slot] = expert;
    for_each_spread(0, cluster.has_others() ? cluster.size() : 0, 1,
                    [&](int rank) { cluster.in(rank, experts)[choice.slot] = expert; });
  }
  if (moves) held.quantize(block);
  cluster.sync();

  // Only now, or the barrier would wait for these stores.
  if (choice.slot >= 0 && static_cast<int>(blockIdx.x) < cluster.size()) {
    route.ids.set(choice.slot, choice.id);
    route.weights[choice.slot] = choice.weight;
  }
  if (!reports && !moves) return;
  const int first_slot = token * top_k;
  count_slots(shared, experts,
              moves && placement.has_capacity() ? first_slot : placement.num_slots(), first_slot);
  if (reports) return report(placement, plan.num_reporters, shared, block);

  const int expert = lane_idx() < top_k ? experts[first_slot + lane_idx()] : -1;
  const int row = row_of(placement, expert, bool{route.given_ids}, shared, block);
  held.write_rows(row, member, top_k, plan.team.value());
  if (member + 1 < plan.team.value()) return;
  held.write_scales(expert, row, top_k);
  if (warp_idx() == kWarps - 1 && lane_idx() < top_k)
    placement.record_slot(first_slot + lane_idx(), expert, row);
}

// Says whether the call suits.
bool launch_as_one(const RouteAndDispatchParams& params, Stream stream) {
  const RouteParams& route = params.route;
  const DispatchParams& dispatch = params.dispatch;
  const Placement& placement = dispatch.placement;
  const int tokens = placement.num_tokens, top_k = placement.top_k;
  if (tokens == 0 || tokens > kLargestCluster * kWarps || top_k > kWarpSize ||
      placement.num_experts > kThreads || placement.of_rows.slots || !HeldRow::suits(params))
    return false;

  const int team = clamp<int64_t>(top_k * dispatch.row_bytes / kBytesPerBlock, 1,
                                  clamp(runtime::sm_count() / 2 / tokens, 1, top_k));
  Plan plan{.way = Routing::first_for(route),
            .cluster = 1,
            .num_reporters = Placer::num_reporters(placement),
            .team = SmallDivisor(team),
            .row = HeldRow::Layout(params),
            .ids = sizeof(Shared)};
  while (plan.cluster * kWarps < tokens) plan.cluster *= 2;
  plan.weights = plan.ids + kWarps * top_k * sizeof(int64_t);
  plan.workspace = plan.weights + kWarps * top_k * sizeof(float);
  plan.experts =
      plan.workspace + kWarps * RouterInMemory::workspace_words(route) * sizeof(uint32_t);

  const LaunchShape shape{round_up(plan.num_reporters + tokens * team, plan.cluster), kThreads,
                          plan.experts + tokens * top_k * sizeof(int16_t), plan.cluster};
  if (shape.shared_bytes > kMaxSharedBytes) return false;
  const auto* kernel = reinterpret_cast<const void*>(route_and_dispatch_kernel);
  if (shape.cluster > 1 && runtime::resident_clusters(kernel, shape) == 0) return false;

  fill_zeros(dispatch.out, dispatch.cleared_bytes, stream);
  fill_zeros(dispatch.scales.to.data, dispatch.scales.cleared_bytes, stream);
  launch(route_and_dispatch_kernel, shape, stream, params, plan);
  return true;
}

}  // namespace

void run_gpu(const RouteAndDispatchParams& params, Stream stream) {
  if (launch_as_one(params, stream)) return;
  params.run_parts([=](const auto& part) { run_gpu(part, stream); });
}

}  // namespace pf
