// Turns the slots of all ranks into rows, by expert, in one of three ways.
//
// Unsorted, for a few tokens on one rank: each expert in use takes all the tokens as they lie, and
//   the results that no slot asked for are left unread. Nothing is copied or waited for.
// Sorted: every block counts all the ids for itself. It then knows each expert's rows, and where
//   its own share of them goes, without a barrier across the grid.
// Sorted together, for many slots: each block counts only its share, and they meet to add them up.
#pragma once

#include "gpu/meeting.h"
#include "gpu/moe/layer.h"

namespace megamoe::moe {

struct RoutingTables {
  static constexpr int kSize = kMaxSharedExperts + kMaxExperts + 1;
  hw::InShared<int> first_route[kSize];  // For each expert, and the total after the last.
  hw::InShared<int> first_tile[kSize];   // Likewise, in row tiles.
  hw::InShared<int> next_row[kSize];  // Where this block's next row goes, among the expert's rows.
};

// The slots that the routed experts may be asked for: [ranks, tokens, top_k].
struct RoutedSlots {
  const Layer& layer;

  DEVICE int count() const { return layer.num_ranks() * per_rank(); }
  DEVICE int per_rank() const { return layer.problem.shape.num_tokens * per_token(); }
  DEVICE int per_token() const { return layer.problem.shape.top_k; }
  DEVICE int home_rank(int slot) const { return slot / per_rank(); }
  DEVICE uint16_t* results() const { return layer.buffers.exchange.results; }
  DEVICE const int32_t* kept_rows() const { return layer.problem.routed.kept.rows; }

  // From this rank's own on, so that ranks in step do not all serve the same homes at once.
  DEVICE int in_turn(int turn) const {
    const int slot = turn + layer.peers.rank * per_rank();
    return slot < count() ? slot : slot - count();
  }

  // -1 for an expert that is not here.
  DEVICE int expert(int slot) const {
    const MoeShape& shape = layer.problem.shape;
    const int32_t* ids = layer.has_peers() ? layer.buffers.exchange.ids : layer.problem.ids;
    const uint32_t local = uint32_t(hw::load(ids + slot)) - layer.peers.rank * shape.num_experts;
    return local < uint32_t(shape.num_experts) ? shape.num_shared + int(local) : -1;
  }
};

// The same for the shared experts, which see only this rank's tokens: [tokens, shared experts].
struct SharedSlots {
  const Layer& layer;

  DEVICE int count() const { return per_rank(); }
  DEVICE int per_rank() const { return layer.problem.shape.num_tokens * per_token(); }
  DEVICE int per_token() const { return layer.problem.shape.num_shared; }
  DEVICE int home_rank(int) const { return layer.peers.rank; }
  DEVICE uint16_t* results() const { return layer.buffers.shared_results; }
  DEVICE const int32_t* kept_rows() const { return layer.problem.shared.kept.rows; }

  DEVICE int in_turn(int turn) const { return turn; }

  DEVICE bool used_by(int token) const {
    return !layer.problem.use_shared || hw::load_constant(layer.problem.use_shared + token);
  }
  DEVICE int expert(int slot) const {
    return used_by(slot / per_token()) ? slot % per_token() : -1;
  }
};

template <int kThreads, int kTileRows, RowForm kForm>
class Router {
 public:
  DEVICE Router(const Layer& layer, RoutingTables& tables) : layer_(layer), tables_(tables) {}

  // For the whole block. Its routes are visible to others after the next meeting of the blocks.
  DEVICE void run() {
    for (int expert = hw::thread_idx(); expert < layer_.num_all_experts(); expert += kThreads) {
      tables_.first_route[expert] = tables_.next_row[expert] = 0;
    }
    hw::sync_block();
    count<16>(RoutedSlots{layer_});
    count<1>(SharedSlots{layer_});
    hw::sync_block();
    if (counts_together()) add_up_counts();
    if (hw::thread_idx() < hw::kWarpSize) accumulate();
    hw::sync_block();
    if (!layer_.sorts()) return;
    write_routes(RoutedSlots{layer_});
    write_routes(SharedSlots{layer_});
  }

 private:
  static DEVICE int share_start(int count, int block) {
    return min(count, block * ceil_div(count, hw::block_count()));
  }

  DEVICE bool counts_together() const { return layer_.routing == Routing::kSortedTogether; }

  // Slots before this block's share go to next_row, and the others to first_route for now.
  template <int kInFlight, class Slots>
  DEVICE void count(Slots slots) {
    const int ours = share_start(slots.count(), hw::block_idx());
    const int begin = counts_together() ? ours : 0;
    const int end =
        counts_together() ? share_start(slots.count(), hw::block_idx() + 1) : slots.count();
    for (int first = begin + hw::thread_idx(); first < end; first += kInFlight * kThreads) {
      int experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        experts[i] = slots.expert(slots.in_turn(min(first + i * kThreads, end - 1)));
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int turn = first + i * kThreads;
        if (turn >= end || experts[i] < 0) continue;
        hw::increment_shared((turn < ours ? tables_.next_row : tables_.first_route) + experts[i]);
      }
    }
  }

  // Leaves the tables as if this block had counted all. The blocks that came earlier go first.
  DEVICE void add_up_counts() {
    uint32_t* totals = layer_.buffers.expert_rows;
    for (int expert = hw::thread_idx(); expert < layer_.num_all_experts(); expert += kThreads) {
      if (const int own = tables_.first_route[expert]) {
        tables_.next_row[expert] = hw::add_relaxed(totals + expert, own);
      }
    }
    meet_blocks({0, kThreads}, &layer_.buffers.counters->blocks_counted);
    for (int expert = hw::thread_idx(); expert < layer_.num_all_experts(); expert += kThreads) {
      tables_.first_route[expert] = hw::load(totals + expert) - tables_.next_row[expert];
    }
    hw::sync_block();
  }

  // One warp turns counts into starts. Each lane takes a run of experts.
  DEVICE void accumulate() {
    const int total = layer_.num_all_experts(), run = ceil_div(total, hw::kWarpSize);
    const int begin = min(total, hw::lane_idx() * run), end = min(total, begin + run);
    int routes = 0, tiles = 0;
    for (int expert = begin; expert < end; ++expert) {
      routes += rows_of(expert), tiles += ceil_div(rows_of(expert), kTileRows);
    }
    routes = sum_of_lower_lanes(routes), tiles = sum_of_lower_lanes(tiles);
    for (int expert = begin; expert < end; ++expert) {
      const int rows = rows_of(expert);
      tables_.first_route[expert] = routes, tables_.first_tile[expert] = tiles;
      routes += rows, tiles += ceil_div(rows, kTileRows);
    }
    if (hw::lane_idx() == hw::kWarpSize - 1) {
      tables_.first_route[total] = routes, tables_.first_tile[total] = tiles;
    }
  }

  DEVICE int rows_of(int expert) const {
    const int slots = tables_.next_row[expert] + tables_.first_route[expert];
    return layer_.sorts() || slots == 0 ? slots : layer_.problem.shape.num_tokens;
  }

  static DEVICE int sum_of_lower_lanes(int value) {
    int sum = value;
#pragma unroll
    for (int distance = 1; distance < hw::kWarpSize; distance *= 2) {
      const int lower = hw::shuffle(sum, (hw::lane_idx() - distance) & (hw::kWarpSize - 1));
      if (hw::lane_idx() >= distance) sum += lower;
    }
    return sum - value;
  }

  // The order of an expert's rows differs from run to run, but no row's result depends on it.
  template <class Slots>
  DEVICE void write_routes(Slots slots) {
    const MoeProblem& problem = layer_.problem;
    const Peers& peers = layer_.peers;
    const bool in_place = layer_.reads_x_in_place;
    const auto* codes =
        in_place ? static_cast<const uint8_t*>(problem.x) : layer_.buffers.exchange.codes;
    const float* scales = in_place ? problem.x_scales : layer_.buffers.exchange.scales;
    const int hidden = problem.shape.hidden;

    const int begin = share_start(slots.count(), hw::block_idx());
    const int end = share_start(slots.count(), hw::block_idx() + 1);
    for (int turn = begin + hw::thread_idx(); turn < end; turn += kThreads) {
      const int slot = slots.in_turn(turn), expert = slots.expert(slot);
      if (expert < 0) continue;
      const int row = hw::increment_shared(tables_.next_row + expert);
      const int home = slots.home_rank(slot), home_slot = slot % slots.per_rank();
      const int64_t token = home_slot / slots.per_token();
      Route* route = layer_.buffers.routes + tables_.first_route[expert] + row;
      hw::store(&route->source, {peers.on(home, codes) + token * kForm.bytes(hidden),
                                 peers.on(home, scales) + token * kForm.scales(hidden)});
      hw::store<void*>(&route->result,
                       peers.on(home, slots.results()) + int64_t{home_slot} * hidden);
      hw::store(&route->row, tables_.first_tile[expert] * kTileRows + row);
      if (problem.keeps()) hw::store(&route->kept_row, hw::load_constant(slots.kept_rows() + slot));
    }
  }

  const Layer& layer_;
  RoutingTables& tables_;
};

}  // namespace megamoe::moe
