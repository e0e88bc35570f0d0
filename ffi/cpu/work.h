// The work that moe.cc, matmul.cc and ragged.cc hand to an instruction set.
#pragma once

#include <cstdint>

#include "common/moe_problem.h"
#include "common/ragged_problem.h"
#include "cpu/matmul_problem.h"
#include "cpu/product.h"
#include "cpu/tiles.h"

namespace megamoe::cpu {

// A run of tokens that fits in the scratch. A row is one token's visit to one expert.
struct MoeChunk {
  const MoeProblem* problem;
  const Product* product;
  int first_token;
  Rows tokens;
  const int32_t* row_of_slot;   // [tokens, top_k + num_shared]; -1 where the slot is skipped
  const int32_t* token_of_row;  // [rows]
  void* results;                // [rows, hidden]
};

// Consecutive rows that go to the same expert.
struct Batch {
  const ExpertStack* stack;
  int64_t expert_idx;  // Counted over all layers.
  int first_row;
  Rows intermediate;
};

struct MoeTile {
  const Batch* batch;
  int first_column, columns;
};

// A run of rows of x that fits in the scratch.
struct MatmulChunk {
  const MatmulProblem* problem;
  const Product* product;
  int first_row;
  Rows rows;
  const MatmulChunk* update;  // The same run of the problem's, if it has one.
};

struct MatmulTile {
  int first_row, rows;  // Within the chunk.
  int first_column, columns;
  int64_t matrix_idx;
};

// A rectangle of one group's weight gradient.
struct OuterTile {
  Group group;
  int first_row, rows;
  int first_column, columns;
};

// These serve every format. `next` is the tile that this thread will probably take next.
struct Steps {
  void (*store_token)(const MoeChunk&, int token_idx);
  void (*gate_and_up)(const MoeChunk&, MoeTile tile, MoeTile next);
  void (*down)(const MoeChunk&, MoeTile tile, MoeTile next);
  void (*combine_token)(const MoeChunk&, int token_idx);

  void (*store_row)(const MatmulChunk&, int row);
  void (*multiply_tile)(const MatmulChunk&, MatmulTile tile, MatmulTile next);
  // Makes a product of bf16 or f32 `values` take `codes` in their place.
  Product (*dequantizing)(Product, Dtype codes, Dtype values);

  void (*outer_tile)(const RaggedOuter&, const Product&, OuterTile tile, OuterTile next);
};

struct InstructionSet {
  const char* name;
  // Null for a format that it lacks. Every set has the same formats.
  const Product* (*product_for)(Dtype weights, Dtype rows);
  // Shared by the sets whose vectors have the same width.
  const Steps* steps;
};

extern const InstructionSet kAmx, kAvx512Bf16, kAvx512Vnni, kAvx512, kAvx2, kNeonDot, kPortable;
extern const Steps kAvx512Steps, kAvx2Steps, kPortableSteps;

}  // namespace megamoe::cpu
