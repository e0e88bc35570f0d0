// The first phase: every thread of the grid helps to put this rank's tokens, as rows, and its ids
// where the experts' ranks will look for them.
#pragma once

#include "gpu/meeting.h"
#include "gpu/moe/layer.h"
#include "gpu/row_block.h"

namespace megamoe::moe {

// This thread or warp among all that share a loop.
struct Worker {
  int idx, count;

  static DEVICE Worker of_threads(int threads) {
    return {hw::block_idx() * threads + hw::thread_idx(), hw::block_count() * threads};
  }
  static DEVICE Worker of_warps(int warps, int warp) {
    return {warp * hw::block_count() + hw::block_idx(), warps * hw::block_count()};
  }
};

DEVICE void zero_counters(const Buffers& buffers, Worker worker) {
  auto* vectors = reinterpret_cast<hw::Bytes16*>(buffers.counters);
  for (int64_t idx = worker.idx; idx < buffers.counter_bytes / 16; idx += worker.count) {
    hw::store(vectors + idx, hw::Bytes16{});
  }
}

// Of the kept gate and up, in 16 bits. Nothing else touches these rows.
DEVICE void zero_unused_rows(const ExpertStack& stack, Worker warp) {
  const Kept& kept = stack.kept;
  if (!kept.count) return;
  const int64_t in_row = stack.intermediate * sizeof(uint16_t) / sizeof(hw::Bytes16);
  const int count = hw::load_constant(kept.count);
  const int64_t first =
      (count < 0 ? 0 : count) * in_row + warp.idx * hw::kWarpSize + hw::lane_idx();
#pragma unroll 1
  for (int64_t idx = first; idx < kept.capacity * in_row; idx += warp.count * hw::kWarpSize) {
    if (kept.gate) hw::store(static_cast<hw::Bytes16*>(kept.gate) + idx, hw::Bytes16{});
    hw::store(static_cast<hw::Bytes16*>(kept.up) + idx, hw::Bytes16{});
  }
}

// Returns the scale of block `idx` of all tokens, having divided by it. Quantised tokens have one.
template <RowForm kForm>
DEVICE float load_token_block(RowBlock& block, const MoeProblem& problem, int idx, int64_t element,
                              int channels) {
  if (kForm.scaled() && problem.x_dtype == Dtype::kE4m3) {
    block.load<Dtype::kE4m3>(problem.x, element, channels);
    return channels > 0 ? hw::load_constant(problem.x_scales + idx) : 0;
  }
  with_wide_float(problem.x_dtype, [&](auto type) {
    block.load<decltype(type)::value>(problem.x, element, channels);
  });
  if (!kForm.scaled()) return 1;
  const float scale = block.e4m3_scale();
#pragma unroll
  for (float& value : block.values) value /= scale;
  return scale;
}

template <RowForm kForm>
DEVICE void publish_tokens(const Layer& layer, Worker worker) {
  if (layer.reads_x_in_place) return;
  const int hidden = layer.problem.shape.hidden, per_token = ceil_div(hidden, kScaleBlock);
  const int num_blocks = layer.problem.shape.num_tokens * per_token;
  const int stride = worker.count / RowBlock::kLanes, in_warp = hw::lane_idx() / RowBlock::kLanes;
  // Unsorted tokens are the rows of every tile, so they go straight to the pool.
  const Exchange& exchange = layer.buffers.exchange;
  const TiledRows& pool = layer.buffers.pool;
  uint8_t* const rows = layer.sorts() ? exchange.codes : pool.codes;

  // The bound is the same for the whole warp, as its shuffles require.
#pragma unroll 1
  for (int idx = worker.idx / RowBlock::kLanes; idx - in_warp < num_blocks; idx += stride) {
    const int64_t token = idx / per_token;
    const int first = idx % per_token * kScaleBlock,
              channels = idx < num_blocks ? hidden - first : 0;
    RowBlock block;
    const float scale =
        load_token_block<kForm>(block, layer.problem, idx, token * hidden + first, channels);
    if (channels == 0) continue;
    uint8_t* codes = rows + token * kForm.bytes(hidden) + kForm.bytes(first);
    if constexpr (kForm.permuted) {
      block.store_permuted<kForm.dtype>(codes);
    } else {
      block.store<kForm.dtype>(codes, channels);
    }
    if (!kForm.scaled() || RowBlock::first_channel(0) != 0) continue;
    float* in_pool = pool.scales + first / kScaleBlock * pool.capacity + token;
    hw::store(layer.sorts() ? exchange.scales + idx : in_pool, scale);
  }
}

// Pushed, so that they arrive with the opening meeting.
DEVICE void publish_ids(const Layer& layer, Worker worker) {
  const Peers& peers = layer.peers;
  const int num_slots = layer.problem.shape.num_tokens * layer.problem.shape.top_k;
  // After a failure a peer may still be inside the failed call, sorting the ids that it has.
  if (worker.idx >= num_slots || failure_so_far(peers)) return;
  int32_t* ours = layer.buffers.exchange.ids + int64_t{peers.rank} * num_slots;
  for (int slot = worker.idx; slot < num_slots; slot += worker.count) {
    const int32_t id = hw::load_constant(layer.problem.ids + slot);
    for (int peer = 0; peer < peers.size; ++peer) hw::store(peers.on(peer, ours) + slot, id);
  }
}

}  // namespace megamoe::moe
