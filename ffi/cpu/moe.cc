#include "cpu/moe.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/arithmetic.h"
#include "common/require.h"

namespace megamoe::cpu {
namespace {

// A chunk decodes each expert's weights once, so it should bring this many rows to each...
constexpr int kWantedRowsPerExpert = 128;
// ...as far as the scratch stays between these sizes.
constexpr int64_t kLeastChunkBytes = int64_t{8} << 20, kMostChunkBytes = int64_t{256} << 20;

// Quantising or combining fewer channels than this is quicker than waking a thread.
constexpr int kChannelsPerTask = 1 << 14;

int slots_per_token(const MoeShape& shape) { return shape.top_k + shape.num_shared; }

// Blocks of 128 in the intermediate rows of one token.
int64_t intermediate_blocks(const MoeShape& shape) {
  return shape.top_k * ceil_div(shape.intermediate, kScaleBlock) +
         shape.num_shared * ceil_div(shape.shared_intermediate, kScaleBlock);
}

// Where each array starts in the scratch.
struct Layout {
  int64_t row_of_slot, token_of_row, outputs, scales, values, end = 0;

  Layout(const MoeShape& shape, int64_t tokens) {
    const int64_t rows = tokens * slots_per_token(shape);
    const int64_t blocks =
        tokens * (ceil_div(shape.hidden, kScaleBlock) + intermediate_blocks(shape));
    row_of_slot = append(rows * sizeof(int32_t));
    token_of_row = append(rows * sizeof(int32_t));
    outputs = append(rows * shape.hidden * sizeof(uint16_t));
    scales = append(blocks * sizeof(float));
    values = append(blocks * kScaleBlock * sizeof(float));
  }

 private:
  int64_t append(int64_t bytes) {
    const int64_t start = end;
    end += round_up(bytes, kCacheLine);
    return start;
  }
};

int max_chunk_tokens(const MoeShape& shape) {
  const int64_t token_bytes = Layout(shape, 1).end;
  const int64_t wanted = ceil_div(kWantedRowsPerExpert * shape.num_experts, shape.top_k);
  const int64_t bytes = std::clamp(wanted * token_bytes, kLeastChunkBytes, kMostChunkBytes);
  return std::clamp<int64_t>(bytes / token_bytes, 1, shape.num_tokens);
}

// Calls `body(first, size)` on the fewest nearly equal parts of `count` that are at most `most`.
template <class Body>
void split_evenly(int count, int most, Body body) {
  for (int first = 0, parts = ceil_div(count, most); parts > 0; --parts) {
    const int size = ceil_div(count - first, parts);
    body(first, size);
    first += size;
  }
}

// Sorts a chunk's slots by expert, and gives every array its place in the scratch.
class Plan {
 public:
  Chunk chunk;
  std::vector<Group> groups;

  Plan(const MoeProblem& problem, Scratch scratch, int operand_bytes, int first_token,
       int num_tokens)
      : problem_(problem), shape_(problem.shape), operand_bytes_(operand_bytes) {
    const Layout layout(shape_, num_tokens);
    uint8_t* base = scratch.data + -reinterpret_cast<uintptr_t>(scratch.data) % kCacheLine;
    row_of_slot_ = reinterpret_cast<int32_t*>(base + layout.row_of_slot);
    token_of_row_ = reinterpret_cast<int32_t*>(base + layout.token_of_row);
    free_scales_ = reinterpret_cast<float*>(base + layout.scales);
    free_values_ = base + layout.values;
    chunk = {.problem = &problem,
             .first_token = first_token,
             .tokens = allocate(num_tokens, shape_.hidden),
             .row_of_slot = row_of_slot_,
             .token_of_row = token_of_row_,
             .outputs = reinterpret_cast<uint16_t*>(base + layout.outputs)};
    sort_slots();
  }

 private:
  QuantizedRows allocate(int count, int width) {
    const QuantizedRows rows = {free_values_, free_scales_, count};
    const int64_t blocks = int64_t{count} * ceil_div(width, kScaleBlock);
    free_values_ += blocks * kScaleBlock * operand_bytes_;
    free_scales_ += blocks;
    return rows;
  }

  // Shared experts are numbered after the routed ones. A skipped slot has expert -1.
  int expert_of(int64_t token_idx, int slot_idx) const {
    if (slot_idx >= shape_.top_k) {
      const bool used = !problem_.use_shared || problem_.use_shared[token_idx];
      return used ? shape_.num_experts + slot_idx - shape_.top_k : -1;
    }
    const int32_t id = problem_.ids[token_idx * shape_.top_k + slot_idx];
    return 0 <= id && id < shape_.num_experts ? id : -1;
  }

  void sort_slots() {
    const int per_token = slots_per_token(shape_), num_slots = chunk.tokens.count * per_token;
    std::vector<int> cursors(shape_.num_experts + shape_.num_shared);
    for (int slot = 0; slot < num_slots; ++slot) {
      const int expert = expert_of(chunk.first_token + slot / per_token, slot % per_token);
      row_of_slot_[slot] = expert;  // Until the rows are known.
      if (expert >= 0) ++cursors[expert];
    }
    for (int expert = 0, first_row = 0; expert < std::ssize(cursors); ++expert) {
      add_groups(expert, first_row, cursors[expert]);
      first_row += std::exchange(cursors[expert], first_row);
    }
    for (int slot = 0; slot < num_slots; ++slot) {
      if (row_of_slot_[slot] < 0) continue;
      row_of_slot_[slot] = cursors[row_of_slot_[slot]]++;
      token_of_row_[row_of_slot_[slot]] = slot / per_token;
    }
  }

  void add_groups(int expert, int first_row, int num_rows) {
    const bool is_shared = expert >= shape_.num_experts;
    const ExpertStack& stack = is_shared ? problem_.shared : problem_.routed;
    const int64_t layer = std::clamp(*problem_.layer, 0, stack.num_layers - 1);
    const int64_t index = layer * stack.num_experts + expert - (is_shared ? shape_.num_experts : 0);
    split_evenly(num_rows, kMaxGroupRows, [&](int first, int size) {
      groups.push_back({&stack, index, first_row + first, allocate(size, stack.intermediate)});
    });
  }

  const MoeProblem& problem_;
  const MoeShape& shape_;
  const int operand_bytes_;
  int32_t *row_of_slot_, *token_of_row_;
  uint8_t* free_values_;
  float* free_scales_;
};

void for_each_token(const Plan& plan, const Threads& threads, void (*step)(const Chunk&, int)) {
  const int num_tokens = plan.chunk.tokens.count;
  const int per_task = ceil_div(kChannelsPerTask, plan.chunk.problem->shape.hidden);
  parallel_for(threads, ceil_div(num_tokens, per_task), [&](int task) {
    const int end = std::min(num_tokens, (task + 1) * per_task);
    for (int token_idx = task * per_task; token_idx < end; ++token_idx) step(plan.chunk, token_idx);
  });
}

template <class Width>
void for_each_tile(const Plan& plan, const Threads& threads, void (*step)(const Chunk&, Tile, Tile),
                   Width width_of) {
  std::vector<Tile> tiles;
  for (const Group& group : plan.groups) {
    const int blocks = ceil_div(width_of(group), kScaleBlock);
    for (int block_idx = 0; block_idx < blocks; ++block_idx) tiles.push_back({&group, block_idx});
  }
  const int count = tiles.size();
  parallel_for(threads, count, [&](int index) {
    step(plan.chunk, tiles[index], tiles[std::min(index + 1, count - 1)]);
  });
}

}  // namespace

int64_t moe_scratch_bytes(const MoeProblem& problem) {
  if (problem.format.rows != Dtype::kE4m3 || !problem.is_block_fp8()) {
    throw no_kernel_for(problem.format);
  }
  return Layout(problem.shape, max_chunk_tokens(problem.shape)).end + kCacheLine;
}

void run_moe(const MoeProblem& problem, Scratch scratch, const InstructionSet& isa,
             const Threads& threads) {
  const MoeShape& shape = problem.shape;
  scratch.require_at_least(moe_scratch_bytes(problem));
  split_evenly(shape.num_tokens, max_chunk_tokens(shape), [&](int first_token, int num_tokens) {
    const Plan plan(problem, scratch, isa.operand_bytes, first_token, num_tokens);
    for_each_token(plan, threads, isa.quantize_token);
    for_each_tile(plan, threads, isa.gate_and_up,
                  [](const Group& group) { return group.stack->intermediate; });
    for_each_tile(plan, threads, isa.down, [&](const Group&) { return shape.hidden; });
    for_each_token(plan, threads, isa.combine_token);
  });
}

}  // namespace megamoe::cpu
