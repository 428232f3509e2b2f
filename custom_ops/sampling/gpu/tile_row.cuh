// A view of one row, through the summaries of its tiles. rules.h describes the interface. A tile
// whose best token is behind a cut is never loaded.
//
// The blocks of a cluster each hold all the summaries, and take every step alike. They talk only in
// a pass over many tiles, which they share out.
#pragma once

#include "sampling/core/rules.h"
#include "sampling/gpu/histogram.cuh"
#include "sampling/gpu/running_sum.cuh"
#include "sampling/gpu/tile_list.cuh"
#include "sampling/gpu/tile_loader.cuh"

namespace pf {

// The start of a block's shared memory. An edit list may borrow the rest until the row is opened.
struct alignas(16) RowPreamble {
  Block::Mailbox block;
  Cluster::Mailbox cluster;
  Bits128 bits[kNumRandoms];
};

// Which of a launch's blocks this is.
struct RowPlace {
  uint32_t row;
  uint32_t state_row;  // its row of the scratch's tile states
  int rank, cluster_size;

  // Where each row has a cluster of 2^bits blocks.
  PF_DEVICE static RowPlace in_clusters(uint32_t bits) {
    const uint32_t row = blockIdx.x >> bits;
    return {row, row, static_cast<int>(blockIdx.x - (row << bits)), 1 << bits};
  }
};

// What a kernel is ready for. Each step up costs a row up to a microsecond.
enum class RowKind {
  kPlain,
  kEdited,  // edits and masks
  kAny,     // and more tiles than fit shared memory
};

template <RowKind kKind>
class TileRow {
 public:
  static constexpr bool kPlain = kKind == RowKind::kPlain;
  static constexpr bool kSorted = false;
  static constexpr int kAtOnce = 4;

  // Its shared memory is this, then the tiles and their list.
  struct alignas(16) Header {
    union {
      RunningSum::Storage sums;
      Histogram histogram;
    };
    Key drawn[kMaxCandidates + 1];
    uint32_t num_listed;
    Boundary foreseen;  // a later candidate, and at least the mass ahead of it
  };

  PF_HD static size_t shared_bytes(const Scores& scores) {
    const size_t tile_bytes =
        scores.scratch.tile_states ? 0 : sizeof(TileSummary) + sizeof(uint16_t);
    return sizeof(Header) + scores.num_tiles() * tile_bytes;
  }

  PF_DEVICE TileRow(const Scores& scores, RowPlace place, char* shared)
      : scores_(scores),
        header_(reinterpret_cast<Header*>(shared)),
        block_(&preamble().block),
        cluster_(&preamble().cluster, place.rank, place.cluster_size),
        row_(place.row),
        loader_(scores, place.row),
        tiles_(kKind == RowKind::kAny && scores.scratch.tile_states
                   ? reinterpret_cast<TileSummary*>(scores.scratch.tile_states +
                                                    int64_t{place.state_row} * num_tiles())
                   : reinterpret_cast<TileSummary*>(header_ + 1)),
        list_(reinterpret_cast<uint16_t*>(tiles_ + num_tiles())),
        sums_(&header_->sums, num_tiles()) {}

  PF_DEVICE bool leads() const { return thread_idx() == 0 && cluster_.rank() == 0; }
  PF_DEVICE const Weights& weights() const { return weights_; }
  PF_DEVICE float best_score() const { return score_of(best_tile_); }
  PF_DEVICE int vocab() const { return scores_.vocab; }
  PF_DEVICE int num_tiles() const { return scores_.num_tiles(); }
  PF_DEVICE Key upper_key(int tile) const { return tiles_[tile].upper_key(tile); }
  PF_DEVICE static RowPreamble& preamble() {
    return *reinterpret_cast<RowPreamble*>(shared_memory());
  }
  PF_DEVICE Block& block() { return block_; }
  PF_DEVICE const Cluster& cluster() const { return cluster_; }
  PF_DEVICE TileLoader<kPlain>& loader() { return loader_; }

  // A block that scans the whole row itself can write the summaries straight here.
  PF_DEVICE TileSummary* fill_in_place() {
    is_filled_ = true;
    return tiles_;
  }

  // The last warp has the least to do next. A barrier passes before anyone reads these.
  PF_DEVICE void seed(const Random& random) {
    static_assert(kNumRandoms <= kWarpSize);
    if (warp_idx() == num_warps() - 1 && lane_idx() < kNumRandoms)
      preamble().bits[lane_idx()] = random(lane_idx());
  }

  PF_DEVICE Bits128 bits(int index) const { return preamble().bits[index]; }

  // Only once.
  PF_DEVICE void open(Scale scale, bool raw) {
    const SamplingScratch& scratch = scores_.scratch;
    const TileSummary* summaries = is_filled_ ? tiles_
                                              : (raw ? scratch.raw_summaries : scratch.summaries) +
                                                    int64_t{row_} * num_tiles();
    scale_ = scale;
    loader_.set_raw(raw);

    Key best = kNoKey;
    for_each_loaded<3>(
        thread_idx(), num_tiles(), num_threads(), [&](int tile) { return summaries[tile]; },
        [&](int tile, TileSummary summary) {
          tiles_[tile] = summary;
          best = max(best, summary.upper_key(tile));
        });
    best_tile_ = block_.reduce(best, Max{});
    weights_ = Weights(scale, best_score());
  }

  // From here on, a tile's `weight` is that of the tokens kept, relative to the row's best token.
  PF_DEVICE Mass narrow(Key key) {
    if (key <= cut_ && summed_) return mass_;
    const bool from_summaries = key == kKeepAll && cut_ == kNoKey;
    if (key > cut_ && !from_summaries) {
      weigh_from(
          Cut(key), loader_, [&](const Tile& tile, float floor) { return weigh(tile, floor); },
          [](int) { return false; });
    }
    cut_ = max(cut_, key);
    return sum_tiles([&](TileSummary& tile) {
      if (from_summaries) tile.weight = tile.weight_under(weights_);
    });
  }

  // Draws come several at a time, a warp for each, which takes no longer than one.
  PF_DEVICE Key draw(int index) {
    static_assert(kMaxCandidates % kAtOnce == 0);
    last_draw_ = index;
    if (index % kAtOnce == 0) {
      if (thread_idx() == 0 && index == 0) header_->foreseen.token = kNoKey;
      for (int own = index + warp_idx(); own < min(index + kAtOnce, kMaxCandidates + 1);
           own += num_warps()) {
        const Key token = draw_in_warp(bits(2 * own));
        if (lane_idx() == 0) header_->drawn[own] = token;
      }
      __syncthreads();
    }
    return header_->drawn[index];
  }

  PF_DEVICE bool weighs_under(Key key, Mass limit, Key dropped) {
    if (dropped == header_->foreseen.token && header_->foreseen.ahead < limit) return true;
    const Cut cut(key);

    // The summaries alone bound the mass, and on peaked rows that mostly settles the question.
    Mass upper = 0, lower = 0;
    for_each_spread(thread_idx(), num_tiles(), num_threads(), [&](int index) {
      const TileSummary tile = tiles_[index];
      if (!cut.keeps(tile.best, index * kTile)) return;
      upper += to_mass(tile.weight);
      lower += least_ahead(cut, tile);
    });
    const auto bounds = block_.reduce_both(upper, lower, Sum{});
    upper = bounds.first;
    const Mass own = upper_key(token_of(dropped) / kTile) >= key ? weights_.mass_of(dropped) : 0;
    if (upper < limit + own) return true;
    return !surely_reaches(bounds.second, limit) && sheds_enough(cut, upper, limit, dropped);
  }

  PF_DEVICE Key best() {
    uint32_t token = ~0u;
    if (warp_idx() == 0) {
      const auto run = loader_.load_run(token_of(best_tile_) / kTile);
      PF_UNROLL
      for (int i = kRun - 1; i >= 0; --i) {
        if (scale_.sanitize(run.scores[i]) == best_score()) token = run.first_token + i;
      }
      token = warp_reduce(token, Min{});
    }
    // The bound holds even if another stream overwrites the input meanwhile.
    return make_key(best_score(),
                    min<uint32_t>(block_.broadcast(token, thread_idx() == 0), scores_.vocab - 1));
  }

  PF_DEVICE Key key_of(uint32_t token) const {
    const auto run = loader_.load_run(token / kTile);
    const float score =
        choose(token % kRun, run.scores[0], run.scores[1], run.scores[2], run.scores[3]);
    return make_key(scale_.sanitize(shuffle(score, token % kTile / kRun)), token);
  }

  PF_DEVICE Key last_from(Key cut) {
    Key inverted = 0;
    const bool shared = for_each_tile_from(cut, [&](const Tile& tile, uint32_t kept, bool) {
      for_each_key(tile, kept, [&](Key key, float) { inverted = max(inverted, ~key); });
    });
    return ~reduce(shared, inverted, Max{});
  }

  PF_DEVICE int count_from(Key cut) {
    uint32_t count = 0;
    const bool shared =
        for_each_tile_from(cut, [&](const Tile&, uint32_t kept, bool) { count += __popc(kept); });
    return reduce(shared, count, Sum{});
  }

 protected:
  // Calls `visit(tile, kept, counts)`, where bit i says whether the cut keeps this lane's score i.
  // Returns whether the blocks shared the tiles out.
  template <class Visit>
  PF_DEVICE bool for_each_tile_from(Key key, Visit visit) {
    const Cut cut(key);
    const int num_listed = list_from(cut, [](int) {});
    mark_kept(cut, num_listed, is_worth_sharing(num_listed), visit);
    return is_worth_sharing(num_listed);
  }

  // The same by this block alone, for a cut that keeps few tiles. `count` is as in TileList.
  template <class Visit>
  PF_DEVICE void for_few_tiles_from(Key key, uint32_t* count, Visit visit) {
    const Cut cut(key);
    const int num_listed =
        list_.fill_few(count, num_tiles(), [&](int index) { return reaches(cut, index); });
    mark_kept(cut, num_listed, false, visit);
  }

  // Calls `visit(key, score)` for each bit of `kept`. There are mostly one or two.
  template <class Visit>
  PF_DEVICE static void for_each_key(const Tile& tile, uint32_t kept, Visit visit) {
    PF_UNROLL_BY(1)
    for (; kept; kept &= kept - 1) {
      const uint32_t i = __ffs(kept) - 1;
      const float score = tile.score_at(i);
      visit(make_key(score, tile.token(i)), score);
    }
  }

  // Keeps the tokens that weigh at least this share of the best.
  PF_DEVICE Key floor_at(float share) const {
    return last_key(scale_.least_score(best_score(), share));
  }

  PF_DEVICE bool reaches(const Cut& cut, int tile) const {
    return cut.keeps(tiles_[tile].best, tile * kTile);
  }

  // Once the row is narrowed, these are the weights of what it keeps.
  PF_DEVICE bool is_narrowed() const { return cut_ != kNoKey; }
  PF_DEVICE Mass mass() const { return mass_; }
  PF_DEVICE Mass mass_of(int tile) const { return to_mass(tiles_[tile].weight); }

  PF_DEVICE float best_of(int tile) const { return tiles_[tile].best; }

  PF_DEVICE void sync(bool shared) const {
    if (shared) return cluster_.sync();
    __syncthreads();
  }

  // Gives the tiles that the cut reaches the weight `weigh(tile, floor)`. The others get 0, unless
  // `leaves(index)`.
  template <class Loader, class Weigh, class Leaves>
  PF_DEVICE void weigh_from(const Cut& cut, const Loader& loader, Weigh weigh, Leaves leaves) {
    const int num_listed = list_from(cut, [&](int index) {
      if (!leaves(index)) tiles_[index].weight = 0;
    });
    pass(loader, cut, 0, num_listed, is_worth_sharing(num_listed),
         [&](const auto& tile, float floor, bool counts) {
           const float weight = weigh(tile, floor);
           if (counts && tile_lane() == 0) tiles_[tile.index].weight = weight;
         });
    if (is_worth_sharing(num_listed)) return fetch_weights(num_listed);
    __syncthreads();
  }

  // Builds the running sum of the tiles' weights, each after `adjust(tile)`.
  template <class Adjust>
  PF_DEVICE Mass sum_tiles(Adjust adjust) {
    summed_ = true;
    mass_ = sums_.build(block_, [&](int index) {
      adjust(tiles_[index]);
      return to_mass(tiles_[index].weight);
    });
    return mass_;
  }

  // By one warp, from a running sum that is not 0.
  PF_DEVICE int pick_tile(uint64_t random) const {
    return sums_.locate(multiply_high(random, mass_), [&](int tile) { return mass_of(tile); })
        .index;
  }

  // By one warp, where token i of a lane's run weighs `weigh(i, score)`. What they lack of
  // `bound` is the chance of kNoKey.
  template <class Run, class Weigh>
  PF_DEVICE Key pick_in_run(const Run& run, uint64_t random, Mass bound, Weigh weigh) const {
    float scores[kRun];
    Mass ends[kRun], mass = 0;
    PF_UNROLL
    for (int i = 0; i < kRun; ++i) {
      scores[i] = scale_.sanitize(run.scores[i]);
      mass += to_mass(weigh(i, scores[i]));
      ends[i] = mass;
    }
    const Prefix<Mass> prefix = warp_scan(mass);
    const Mass total = max(prefix.total, bound);
    const Mass target = multiply_high(random, total) - prefix.before;  // wraps if ahead
    int place = kRun - 1;
    float score = scores[place];
    PF_UNROLL
    for (int i = kRun - 2; i >= 0; --i) {
      if (target < ends[i]) {
        place = i;
        score = scores[i];
      }
    }
    return warp_reduce(target < mass ? make_key(score, run.first_token + place) : kNoKey, Max{});
  }

  // The running sum of the tiles makes room for it, so a draw must narrow again.
  PF_DEVICE Histogram& borrow_histogram() {
    summed_ = false;
    return header_->histogram;
  }

  const Scores& scores_;
  Header* const header_;
  Block block_;
  Cluster cluster_;
  Weights weights_;
  Key best_tile_;  // its upper key

 private:
  template <class T, class Op>
  PF_DEVICE T reduce(bool shared, T value, Op op) {
    value = block_.reduce(value, op);
    return shared ? cluster_.reduce(value, op) : value;
  }

  // A tile's best token may be ahead of the cut, and then no more than 127 others are behind.
  PF_DEVICE Mass least_ahead(const Cut& cut, TileSummary tile) const {
    const float most_behind = (kTile - 1) * weights_(cut.score);
    return tile.best > cut.score ? to_mass(max(weights_(tile.best), tile.weight - most_behind)) : 0;
  }

  // The margin is more than a summary's rounding, so a refusal by bounds is one by the full sum
  // too.
  PF_DEVICE static bool surely_reaches(Mass lower, Mass limit) {
    return lower >= limit + (limit >> 14);
  }

  // How much the listed tiles from `first` on could shed.
  PF_DEVICE Mass most_shed(const Cut& cut, int first, int last) {
    Mass most = 0;
    for_each_spread(first + thread_idx(), last, num_threads(), [&](int place) {
      const TileSummary tile = tiles_[list_[place]];
      most += to_mass(tile.weight) - min(least_ahead(cut, tile), to_mass(tile.weight));
    });
    return block_.reduce(most, Sum{});
  }

  // Weighs the tiles until the bounds settle it. On a flat row a refusal needs nearly all of them,
  // so that pass also weighs for the candidate that would then be tried.
  PF_DEVICE bool sheds_enough(const Cut& cut, Mass upper, Mass limit, Key candidate) {
    const int num_listed = list_from(cut, [](int) {}), batch = 5 * num_groups() * cluster_.size();
    const bool shared = is_worth_sharing(num_listed);
    Key rival = kNoKey;
    const bool is_flat = num_listed > max(256, num_tiles() - num_tiles() / 8);
    for (int next = last_draw_ + 1; is_flat && next % kAtOnce && !rival; ++next) {
      if (header_->drawn[next] > candidate) rival = header_->drawn[next];
    }

    Mass between = 0;
    for (int first = 0; first < num_listed && upper >= limit; first += batch) {
      Mass shed = 0;
      pass(loader_, cut, first, min(first + batch, num_listed), shared,
           [&](const Tile& tile, float floor, bool counts) {
             const float before = tiles_[tile.index].weight,
                         after = min(weigh(tile, floor), before);
             const float ahead = rival ? min(weigh(tile, score_of(rival)), after) : after;
             if (!counts || tile_lane() != 0) return;
             shed += to_mass(before) - to_mass(after);
             between += to_mass(after) - to_mass(ahead);
           });
      upper -= reduce(shared, shed, Sum{});
      if (!is_flat && upper >= limit && first + batch < num_listed &&
          surely_reaches(upper - most_shed(cut, first + batch, num_listed), limit))
        break;
    }
    if (upper < limit || !rival) return upper < limit;

    upper -= reduce(shared, between, Sum{});
    if (thread_idx() == 0) header_->foreseen = {rival, upper};
    __syncthreads();
    return false;
  }

  // Of the listed tiles that other blocks weighed.
  PF_DEVICE void fetch_weights(int num_listed) {
    cluster_.sync();
    const uint32_t each = ceil_div<uint32_t>(num_listed, cluster_.size());
    for_each_spread(thread_idx(), num_listed, num_threads(), [&](uint32_t place) {
      float* weight = &tiles_[list_[place]].weight;
      const int rank = place / each;
      if (rank != cluster_.rank()) *weight = *cluster_.in(rank, weight);
    });
    cluster_.stop_reading();
  }

  PF_DEVICE float weigh(const Tile& tile, float floor) const {
    return tile.weigh(weights_, [=](float score) { return score >= floor; });
  }

  // One half of the bits picks a tile and the other a token in it.
  PF_DEVICE Key draw_in_warp(Bits128 random) const {
    if (mass_ == 0) return kNoKey;
    const int index = pick_tile(random.low);
    const auto run = loader_.load_run(index);
    const Weights weights(scale_, tiles_[index].best);
    const Cut cut(cut_);
    return pick_in_run(run, random.high, 0, [&](int i, float score) {
      return cut.keeps(score, run.first_token + i) ? weights(score) : 0.0f;
    });
  }

  template <class Visit>
  PF_DEVICE void mark_kept(const Cut& cut, int num_listed, bool shared, Visit visit) const {
    pass(loader_, cut, 0, num_listed, shared, [&](const Tile& tile, float floor, bool counts) {
      uint32_t kept = 0;
      PF_UNROLL
      for (int i = 0; i < kPerLane; ++i) kept |= tile.scores[i] >= floor ? 1u << i : 0;
      visit(tile, counts ? kept : 0, counts);
    });
  }

  template <class PassedOver>
  PF_DEVICE int list_from(const Cut& cut, PassedOver passed_over) {
    return list_.fill(
        block_, num_tiles(), [&](int index) { return reaches(cut, index); }, passed_over);
  }

  // To exchange results takes as long as two turns of loads.
  PF_DEVICE bool is_worth_sharing(int num_listed) const {
    return cluster_.has_others() && num_listed > 3 * num_groups();
  }

  // Calls `visit(tile, floor, counts)` for a part of the list, where the cut keeps the scores from
  // `floor` up.
  template <class Loader, class Visit>
  PF_DEVICE void pass(const Loader& loader, const Cut& cut, int first, int last, bool shared,
                      Visit visit) const {
    if (shared) {
      const int each = ceil_div<uint32_t>(last - first, cluster_.size());
      first += cluster_.rank() * each;
      last = min(last, first + each);
    }

    // Comparing with the floor already drops NaN, and all else that sanitising would mask.
    const bool sanitizes = best_score() == scale_.largest() || cut.score <= scale_.masked();
    list_.for_each(loader, first, last, [&](auto& tile, bool counts) {
      if (sanitizes) tile.sanitize(scale_);
      const float floor = tile.floor_for(cut);
      visit(tile, floor, counts);
    });
  }

  const uint32_t row_;
  TileLoader<kPlain> loader_;
  TileSummary* const tiles_;
  const TileList list_;
  const RunningSum sums_;

  Scale scale_;
  Key cut_ = kNoKey;  // the tile weights count the tokens that this keeps
  Mass mass_;
  int last_draw_;
  bool is_filled_ = false, summed_ = false;
};

}  // namespace pf
