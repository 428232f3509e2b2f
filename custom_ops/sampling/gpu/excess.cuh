// Draws from max(p - q, 0). That is 0 wherever p is, so q is read only beside the tiles that p
// keeps.
#pragma once

#include "sampling/core/accept_row.h"
#include "sampling/gpu/select.cuh"

namespace pf {

struct TileWithProposal : Tile {
  float proposed[kPerLane];
};

// A row's own loader, which also loads the same tile of q.
template <class Loader>
struct ProposalLoader {
  struct Pending {
    typename Loader::Pending own;
    AnyFloat<StoredTile> proposed;
  };

  const Loader& loader;
  Reals probs;
  int length;  // q is 0 from here on

  PF_DEVICE Pending start(int index) const {
    Pending pending;
    pending.own = loader.start(index);

    // The 16-bit types load alike.
    pending.proposed.fill(
        probs.dtype == DType::kFloat ? DType::kFloat : DType::kHalf, [&](auto& stored, auto zero) {
          stored.load(static_cast<const decltype(zero)*>(probs.data), length, index, zero);
        });
    return pending;
  }

  PF_DEVICE TileWithProposal finish(const Pending& pending) const {
    TileWithProposal tile{loader.finish(pending.own), {}};
    pending.proposed.visit(probs.dtype, [&](const auto& stored) { stored.widen(tile.proposed); });
    return tile;
  }
};

template <RowKind kKind>
class AcceptingRow : public SelectingRow<kKind> {
  using Base = SelectingRow<kKind>;

 public:
  using Base::Base;

  template <class T>
  PF_DEVICE T everywhere(const T& value) {
    return this->block().broadcast(value, thread_idx() == 0);
  }

  // The row has no other use afterwards.
  PF_DEVICE Key draw_excess(const Excess& excess, Reals probs) {
    const int length = probs ? this->vocab() : 0;
    this->weigh_from(excess.cut(),
                     ProposalLoader<TileLoader<Base::kPlain>>{this->loader(), probs, length},
                     [&](const TileWithProposal& tile, float) {
                       float sums[2] = {};
                       PF_UNROLL
                       for (int i = 0; i < kPerLane; ++i)
                         sums[i % 2] += excess(tile.scores[i], tile.token(i), tile.proposed[i]);
                       return group_reduce(sums[0] + sums[1], kTileLanes, Sum{});
                     });
    if (this->sum_tiles([](TileSummary&) {}) == 0) return kNoKey;

    Key token = kNoKey;
    if (warp_idx() == 0) {
      const Bits128 random = this->bits(kExcessBits);
      const int index = this->pick_tile(random.low);
      const uint32_t first = index * kTile + lane_idx() * kRun;
      float proposed[kRun];
      probs.gather<kRun>(first, 1, lane_idx() < kTile / kRun ? length - first : 0, proposed);
      token = this->pick_in_run(
          this->loader().load_run(index), random.high,
          [&](int i, float score) { return excess(score, first + i, proposed[i]); });
    }
    return everywhere(token);
  }
};

}  // namespace pf
