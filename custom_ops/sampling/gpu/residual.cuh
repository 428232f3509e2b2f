// Draws from max(p - q, 0), the residual distribution of Leviathan, Kalman and Matias,
// "Fast Inference from Transformers via Speculative Decoding" (2023).
//
// Each tile's weight is at least the residual of its tokens. A heavy tile is loaded with q, and
// gets its exact residual. A light tile keeps its weight under p, so most of a wide support stays
// unread. A try picks a tile by that weight, and then a token by its residual, or none for the rest
// of the weight. This is rejection sampling, so a token that it gives has the exact distribution.
// After kMaxCandidates tries without one, the light tiles are loaded too. The residual is 0
// wherever p is, so q is read only beside the tiles that p keeps.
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

  // This overwrites the tiles' weights, so the row has no other use afterwards. The cut `exact`
  // reaches the tiles that get their exact residual.
  PF_DEVICE int draw_residual(const Residual& residual, Reals probs) {
    const Key heavy = this->cut_at_share(residual.total() * kHeavyShare);
    Key exact = probs && this->is_narrowed() ? max(heavy, residual.cut()) : residual.cut();
    PF_UNROLL_BY(1)
    for (;; exact = residual.cut()) {
      const bool is_all_exact = exact == residual.cut();
      if (weigh_tiles(residual, probs, Cut(exact)) == 0) return -1;

      // The earliest try that gives a token wins.
      uint32_t found = 0;
      const int first = is_all_exact ? kMaxCandidates : 0, last = kMaxCandidates + is_all_exact;
      for (int index = first + warp_idx(); index < last && !found; index += num_warps()) {
        const Key token = try_in_warp(residual, probs, Cut(exact), this->bits(2 * index));
        if (token != kNoKey) found = (last - index) * kMaxVocab + token_of(token);
      }
      found = this->block().reduce(found, Max{});
      if (found) return found % kMaxVocab;
      if (is_all_exact) return -1;
    }
  }

 private:
  static constexpr float kHeavyShare = 0x1p-12f;  // of the support, in a tile's best token
  static_assert(kResidualBits == 2 * kMaxCandidates);

  PF_DEVICE int length_of(Reals probs) const { return probs ? this->vocab() : 0; }

  PF_DEVICE Mass weigh_tiles(const Residual& residual, Reals probs, const Cut& exact) {
    const ProposalLoader<TileLoader<kKind>> loader{this->loader(), probs, length_of(probs)};
    const auto weigh = [&](const TileWithProposal& tile, float) {
      float sums[2] = {};
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i)
        sums[i % 2] += residual(tile.scores[i], tile.token(i), tile.proposed[i]);
      return group_reduce(sums[0] + sums[1], kTileLanes, Sum{});
    };
    this->reweigh_tiles(exact, loader, weigh,
                        [&](int index) { return this->upper_key(index) >= residual.cut(); });
    return this->sum_tiles([](TileSummary&) {});
  }

  PF_DEVICE Key try_in_warp(const Residual& residual, Reals probs, const Cut& exact,
                            Bits128 random) {
    const int index = this->pick_tile(random.low), first = index * kTile + lane_idx() * kPackSize;
    float proposed[kPackSize];
    probs.gather<kPackSize>(first, 1, lane_idx() < kTile / kPackSize ? length_of(probs) - first : 0,
                            proposed);
    return this->pick_in_tile(
        this->loader().load_by_warp(index), random.high,
        this->reaches(exact, index) ? 0 : this->mass_of(index),
        [&](int i, float score) { return residual(score, first + i, proposed[i]); });
  }
};

}  // namespace pf
