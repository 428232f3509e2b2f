// Turns a row's id lists into edited scores. Each token that the lists mention has a mark, which
// is one bit, and an entry, which gets its new score. A tile's entries are consecutive and in token
// order, so a token's entry is the tile's start plus the number of marks before it in the tile.
// That needs neither a sort nor a hash table, and takes four steps:
//
//   mark       set the bit of each token that is mentioned
//   allocate   give each tile its start, by a prefix sum of the numbers of marks
//   merge      combine the mentions of each token by integer atomics, whose order does not matter
//   apply      compute each entry's score
//
// Each block lists a slice of the tiles on its own. It reads every list, and starts its entries
// after as many as the earlier tiles could need.
#pragma once

#include "common/launch.cuh"
#include "sampling/gpu/slicing.cuh"
#include "sampling/gpu/tile.cuh"

namespace pf {

struct alignas(8) MarkedTile {
  uint32_t words[kTile / 32];
  uint32_t start;
  uint8_t before[kTile / 32];  // the marks in earlier words

  PF_DEVICE uint32_t count_marks() {
    uint32_t count = 0;
    PF_UNROLL
    for (int word = 0; word < kTile / 32; ++word) {
      before[word] = count;
      count += __popc(words[word]);
    }
    return count;
  }

  PF_DEVICE uint32_t entry_of(uint32_t token) const {
    const uint32_t word = token % kTile / 32;
    return start + before[word] + __popc(words[word] & ((1u << token % 32) - 1));
  }

  // The inverse, as an offset in the tile.
  PF_DEVICE uint32_t offset_of(uint32_t entry) const {
    uint32_t rank = entry - start;
    const uint32_t word = (rank >= before[1]) + (rank >= before[2]) + (rank >= before[3]);
    const uint32_t marks = words[word];
    uint32_t bit = 0;
    rank -= before[word];
    PF_UNROLL
    for (uint32_t half = 16; half; half /= 2) {
      if (static_cast<uint32_t>(__popc(marks & ((1u << (bit + half)) - 1))) <= rank) bit += half;
    }
    return 32 * word + bit;
  }
};

class EditList {
  static constexpr int kWindowTiles = 1280;  // a longer slice is listed in parts

 public:
  // The block's shared memory from `offset` on: a window's tiles, and then `num_shared` entries.
  struct Space {
    uint32_t offset = 0, num_shared = 0;
  };

  // Grows `shared_bytes` to hold the space.
  static Space reserve(const Scores& scores, Slicing slicing, uint32_t offset,
                       size_t& shared_bytes) {
    if (!scores.scratch.is_edited) return {};
    const size_t fixed = offset + min<int>(slicing.tiles_each, kWindowTiles) * sizeof(MarkedTile);
    const uint32_t num_shared =
        min<size_t>(scores.scratch.max_edits, (kMaxSharedBytes - fixed) / sizeof(Edit));
    shared_bytes = max(shared_bytes, fixed + num_shared * sizeof(Edit));
    return {offset, num_shared};
  }

  // Lists these tiles, unless the whole row has no edits. Returns whether it has any.
  template <bool kMayShard>
  PF_DEVICE static bool write(const Scores& scores, int64_t row, TileRange tiles, Block& block,
                              Space space) {
    const Edits& edits = scores.edits;
    const Slot slot = scores.slots[row];
    const RowEdits own = edits.of_row(slot, [&](int first, int last) {
      return block.reduce(edits.history.count(slot.request, scores.vocab, first + thread_idx(),
                                              last, num_threads()),
                          Sum{});
    });

    // A server's empty ban list has a length of 1, and holds padding.
    const bool any =
        slot && (own.history_first < own.history_end || own.prompt_end || own.drafts_end ||
                 own.eos_end || edits.bias.width || own.banned_end > kWarpSize ||
                 ballot(edits.banned.count(slot.request, scores.vocab, lane_idx(), own.banned_end,
                                           kWarpSize)));
    if (tiles.first == 0 && thread_idx() == 0) scores.scratch.is_edited[row] = any;
    if (!any) return false;

    for_each_spread(tiles.first, tiles.last, kWindowTiles, [&](int first) {
      EditList list(scores, row, own, first, min(+kWindowTiles, tiles.last - first), space);
      const uint32_t count = list.allocate(block, list.mark());
      if (count) list.merge();
      list.apply<kMayShard>(count);
    });
    return true;
  }

 private:
  PF_DEVICE EditList(const Scores& scores, int64_t row, const RowEdits& own, int first_tile,
                     int num_tiles, Space space)
      : scores_(scores),
        row_(row),
        own_(own),
        first_tile_(first_tile),
        num_tiles_(num_tiles),
        num_shared_(space.num_shared),
        tiles_(reinterpret_cast<MarkedTile*>(shared_memory() + space.offset)),
        shared_edits_(reinterpret_cast<Edit*>(tiles_ + num_tiles)) {}

  PF_DEVICE int64_t first_in_scratch() const {
    return row_ * scores_.scratch.max_edits + first_entry_;
  }
  PF_DEVICE float* edited() const { return scores_.scratch.edited_scores + first_in_scratch(); }
  PF_DEVICE uint32_t* bias_ends() const { return scores_.scratch.bias_ends + first_in_scratch(); }

  // The first entries, which are a language's commonest tokens, merge in shared memory. The others
  // do so in global memory, where their scores will lie.
  PF_DEVICE Edit* global_edits() const { return reinterpret_cast<Edit*>(edited()); }

  // Calls `visit(token, kind, position)`, where tokens count from the window's first and may lie
  // outside it.
  template <class Visit>
  PF_DEVICE void for_each_mention(const RowEdits& own, Visit visit) const {
    scores_.edits.for_each_mention(
        own, thread_idx(), num_threads(),
        [&](uint32_t id, Edit kind, int position) { visit(id - first_token(), kind, position); });
    __syncthreads();
  }

  PF_DEVICE uint32_t first_token() const { return first_tile_ * kTile; }
  PF_DEVICE uint32_t num_tokens() const {
    return min(num_tiles_ * kTile, scores_.vocab - first_token());
  }

  // Unless a bias or a held EOS can mark a token, a mark itself says that the token was seen. The
  // prompt is then read only once.
  PF_DEVICE bool marks_mean_seen() const { return !scores_.edits.bias.width && !own_.eos_end; }

  // Returns how many of this thread's mentions are of earlier tiles.
  PF_DEVICE uint32_t mark() const {
    for_each_spread(thread_idx(), num_tiles_, num_threads(), [&](int tile) { tiles_[tile] = {}; });
    __syncthreads();
    uint32_t num_earlier = 0;
    for_each_mention(own_, [&](uint32_t token, Edit, int) {
      num_earlier += token + first_token() < first_token();
      if (token < num_tokens())
        atomicOr(&tiles_[token / kTile].words[token % kTile / 32], 1u << token % 32);
    });
    return num_earlier;
  }

  // Gives each tile its range of entries, and clears them. Returns their number.
  PF_DEVICE uint32_t allocate(Block& block, uint32_t num_earlier) {
    const SamplingScratch& scratch = scores_.scratch;
    const int per_thread = ceil_div<uint32_t>(num_tiles_, num_threads());
    const int first = thread_idx() * per_thread, last = min<int>(first + per_thread, num_tiles_);
    uint32_t own = 0;
    for_each_spread(first, last, 1, [&](int tile) {
      tiles_[tile].start = own;
      own += tiles_[tile].count_marks();
    });
    const Prefix<uint64_t> prefix = block.scan(uint64_t{num_earlier} << 32 | own);
    const uint32_t before = prefix.before, count = prefix.total;
    first_entry_ = min<uint32_t>(prefix.total >> 32, first_tile_ * kTile);

    for_each_spread(first, last, 1, [&](int tile) { tiles_[tile].start += before; });
    const Edit initial = marks_mean_seen() ? kInPrompt : 0;
    for_each_spread(thread_idx(), count, num_threads(), [&](uint32_t entry) {
      if (entry < num_shared_) {
        shared_edits_[entry] = initial;
      } else {
        global_edits()[entry] = initial;
      }
      if (scratch.bias_ends) bias_ends()[entry] = 0;
    });
    __syncthreads();

    for_each_spread(thread_idx(), num_tiles_, num_threads(), [&](int index) {
      const MarkedTile& tile = tiles_[index];
      const int64_t at = row_ * scores_.num_tiles() + first_tile_ + index;
      scratch.edit_starts[at] = first_entry_ + tile.start;
      scratch.marks[at] = {{tile.words[0], tile.words[1], tile.words[2], tile.words[3]}};
    });
    return count;
  }

  PF_DEVICE void merge() const {
    RowEdits rest = own_;
    if (marks_mean_seen()) {
      rest.prompt_end = 0;
      rest.history_first =
          own_.frequency != 0 || own_.presence != 0 ? own_.generated_first : own_.history_end;
    }
    for_each_mention(rest, [&](uint32_t token, Edit kind, int position) {
      const auto merge_into = [&](Edit* edit) {
        if (kind == kGeneratedOnce) {
          atomicAdd(edit, +kGeneratedOnce);
        } else {
          atomicOr(edit, kind);
        }
      };
      if (token >= num_tokens()) return;
      const uint32_t entry = tiles_[token / kTile].entry_of(token);
      if (kind == kBiased) {
        atomicMax(bias_ends() + entry, static_cast<uint32_t>(position + 1));
      } else if (entry < num_shared_) {
        merge_into(shared_edits_ + entry);
      } else {
        merge_into(global_edits() + entry);
      }
    });
  }

  // Each thread takes several entries at once, to overlap their searches and their loads.
  template <int kBatch, bool kMayShard>
  PF_DEVICE void apply_from(uint32_t first, uint32_t count) const {
    uint32_t entries[kBatch], tiles[kBatch] = {};
    PF_UNROLL
    for (int i = 0; i < kBatch; ++i)
      entries[i] = first + i * num_threads() < count ? first + i * num_threads() : first;
    PF_UNROLL_BY(1)
    for (uint32_t span = num_tiles_; span > 1; span -= span / 2) {
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i)
        tiles[i] += tiles_[tiles[i] + span / 2].start <= entries[i] ? span / 2 : 0;
    }

    float scores[kBatch];
    Edit edits[kBatch];
    dispatch_float(scores_.dtype, [&](auto type) {
      const auto* from =
          static_cast<const decltype(type)*>(scores_.data) + row_ * scores_.row_stride;
      PF_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t token =
            first_token() + tiles[i] * kTile + tiles_[tiles[i]].offset_of(entries[i]);
        scores[i] = to_float(from[kMayShard ? scores_.shards.offset_of(token) : token]);
      }
    });
    PF_UNROLL
    for (int i = 0; i < kBatch; ++i)
      edits[i] = entries[i] < num_shared_ ? shared_edits_[entries[i]] : global_edits()[entries[i]];
    PF_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i && entries[i] == first) break;
      edited()[entries[i]] = scores_.edits.apply(
          own_, scores[i], edits[i], scores_.scratch.bias_ends ? bias_ends()[entries[i]] : 0);
    }
  }

  template <bool kMayShard>
  PF_DEVICE void apply(uint32_t count) const {
    if (count <= 2u * num_threads()) {
      if (thread_idx() < static_cast<int>(count)) apply_from<2, kMayShard>(thread_idx(), count);
    } else {
      for_each_spread(thread_idx(), count, 4 * num_threads(),
                      [&](int first) { apply_from<4, kMayShard>(first, count); });
    }
    __syncthreads();
  }

  const Scores& scores_;
  const int64_t row_;
  const RowEdits& own_;
  const uint32_t first_tile_, num_tiles_, num_shared_;
  MarkedTile* const tiles_;
  Edit* const shared_edits_;
  uint32_t first_entry_ = 0;
};

}  // namespace pf
