// The arithmetic of the layer, written once for all instruction sets.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/projection.h"

namespace megamoe::cpu {
namespace {

WeightBlock weight_block(const Projection& matrix, Tile tile, int columns, int depth) {
  const int64_t expert_idx = tile.group->expert_idx;
  const int64_t first_column = expert_idx * columns + tile.block_idx * kScaleBlock;
  const int64_t scale_row = expert_idx * ceil_div(columns, kScaleBlock) + tile.block_idx;
  return {
      .codes = static_cast<const uint8_t*>(matrix.codes) + first_column * depth,
      .scales = static_cast<const float*>(matrix.scales) + scale_row * ceil_div(depth, kScaleBlock),
      .bias = matrix.bias ? matrix.bias + first_column : nullptr,
      .columns = block_width(columns, tile.block_idx),
      .depth = depth};
}

float block_scale(const float* values, int width) {
  // As integers, magnitudes keep their order and NaN is above them all.
  Ints largest = Ints(splat(kMinAmax));
  for (int column = 0; column < width; column += kLanes) {
    const Ints size = load<Ints>(values + column) & INT32_MAX;
    largest = size > largest ? size : largest;
  }
  int32_t amax = 0;
  for (int lane = 0; lane < kLanes; ++lane) amax = std::max(amax, +largest[lane]);
  return std::bit_cast<float>(amax) * kInverseE4m3Max;
}

// One block of one row of QuantizedRows.
template <class Isa>
class QuantizedBlock {
 public:
  QuantizedBlock(const QuantizedRows& rows, int block_idx, int row) {
    const int64_t index = int64_t{block_idx} * rows.count + row;
    operands_ = static_cast<typename Isa::Operand*>(rows.values) + index * kScaleBlock;
    scale_ = rows.scales + index;
  }

  void quantize(const float* values, int width) {
    const float scale = *scale_ = block_scale(values, width);
    for (int column = 0; column < width; column += kLanes) {
      Isa::store_operands(operands_ + column, round_to_e4m3(load<Floats>(values + column) / scale));
    }
  }

  // For values that are e4m3 already.
  void assign(const float* values, int width, float scale) {
    *scale_ = scale;
    for (int column = 0; column < width; column += kLanes) {
      Isa::store_operands(operands_ + column, load<Floats>(values + column));
    }
  }

 private:
  typename Isa::Operand* operands_;
  float* scale_;
};

template <class Isa>
void quantize_token(const Chunk& chunk, int token_idx) {
  const MoeProblem& problem = *chunk.problem;
  const int hidden = problem.shape.hidden, num_blocks = ceil_div(hidden, kScaleBlock);
  const int64_t token = chunk.first_token + token_idx;
  for (int block_idx = 0; block_idx < num_blocks; ++block_idx) {
    const int width = block_width(hidden, block_idx);
    const int64_t first = token * hidden + block_idx * kScaleBlock;
    alignas(Floats) float values[kScaleBlock];
    for (int column = 0; column < width; column += kLanes) {
      store(values + column, load_as_floats(problem.x, problem.x_dtype, first + column));
    }
    QuantizedBlock<Isa> target(chunk.tokens, block_idx, token_idx);
    if (problem.x_dtype == Dtype::kE4m3) {
      target.assign(values, width, problem.x_scales[token * num_blocks + block_idx]);
    } else {
      target.quantize(values, width);
    }
  }
}

template <class Isa>
void gate_and_up(const Chunk& chunk, Tile tile, Tile next) {
  const auto weights_of = [&](Projection ExpertStack::* matrix, Tile tile) {
    const ExpertStack& stack = *tile.group->stack;
    return weight_block(stack.*matrix, tile, stack.intermediate, chunk.problem->shape.hidden);
  };
  const Group& group = *tile.group;
  const int num_rows = group.intermediate.count;
  const WeightBlock gate_weights = weights_of(&ExpertStack::gate, tile);
  const WeightBlock up_weights = weights_of(&ExpertStack::up, tile);

  alignas(kCacheLine) Totals gate, up;
  Projector<Isa> projector(chunk.tokens, chunk.token_of_row + group.first_row, num_rows);
  projector.project(gate_weights, up_weights.codes, gate);
  projector.project(up_weights, weights_of(&ExpertStack::gate, next).codes, up);

  const Activation activation = chunk.problem->activation;
  const int width = gate_weights.columns;
  for (int row = 0; row < num_rows; ++row) {
    for (int column = 0; column < width; column += kLanes) {
      float* value = &gate[row][column];
      store(value, activate(activation, load<Floats>(value), load<Floats>(&up[row][column])));
    }
    QuantizedBlock<Isa>(group.intermediate, tile.block_idx, row).quantize(gate[row], width);
  }
}

template <class Isa>
void down(const Chunk& chunk, Tile tile, Tile next) {
  const int hidden = chunk.problem->shape.hidden;
  const auto weights_of = [&](Tile tile) {
    return weight_block(tile.group->stack->down, tile, hidden, tile.group->stack->intermediate);
  };
  const Group& group = *tile.group;
  const int num_rows = group.intermediate.count;
  const WeightBlock weights = weights_of(tile);

  alignas(kCacheLine) Totals totals;
  Projector<Isa> projector(group.intermediate, nullptr, num_rows);
  projector.project(weights, weights_of(next).codes, totals);

  for (int row = 0; row < num_rows; ++row) {
    uint16_t* output =
        chunk.outputs + int64_t{group.first_row + row} * hidden + tile.block_idx * kScaleBlock;
    for (int column = 0; column < weights.columns; column += kLanes) {
      store_low_halves(output + column, to_bf16(load<Floats>(&totals[row][column])));
    }
  }
}

void combine_token(const Chunk& chunk, int token_idx) {
  const MoeProblem& problem = *chunk.problem;
  const int hidden = problem.shape.hidden, top_k = problem.shape.top_k;
  const int num_slots = top_k + problem.shape.num_shared;
  const int64_t token = chunk.first_token + token_idx;

  const uint16_t* outputs[kMaxTopK + kMaxSharedExperts];
  float weights[kMaxTopK + kMaxSharedExperts];
  int count = 0;
  for (int slot_idx = 0; slot_idx < num_slots; ++slot_idx) {
    const int64_t row = chunk.row_of_slot[token_idx * num_slots + slot_idx];
    if (row < 0) continue;
    outputs[count] = chunk.outputs + row * hidden;
    weights[count++] = slot_idx < top_k ? problem.weights[token * top_k + slot_idx] : 1.0f;
  }
  for (int column = 0; column < hidden; column += kLanes) {
    Floats sum = {};
    for (int i = 0; i < count; ++i)
      sum += weights[i] * from_bf16(load_widened(outputs[i] + column));
    store_rounded(problem.y, problem.y_dtype, token * hidden + column, sum);
  }
}

template <class Isa>
constexpr InstructionSet make_instruction_set(const char* name) {
  return {
      name,         sizeof(typename Isa::Operand), quantize_token<Isa>, gate_and_up<Isa>, down<Isa>,
      combine_token};
}

}  // namespace
}  // namespace megamoe::cpu
