// One call of the mixture-of-experts layer, as every native kernel receives it.
#pragma once

#include <cstdint>

#include "common/weights.h"

namespace megamoe {

inline constexpr int kWidthMultiple = 64;
inline constexpr int kMaxWidth = 1 << 16;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxSharedExperts = 8;
inline constexpr int kMaxTokens = 1 << 24;
inline constexpr int kRankMultiple = 8;

struct MoeShape {
  int num_tokens, hidden, top_k;
  int num_experts, intermediate;
  int num_shared, shared_intermediate;  // Both 0 without shared experts.
};

// As in jax_megamoe/moe/arithmetic.py. The routed and the shared experts have the same.
struct Arithmetic {
  Dtype weights;
  Dtype rows;  // Tokens and intermediates. In e4m3 and int8 they have a scale for 128 channels.
  bool depth_first;

  // What an expert's result for one token is rounded to.
  constexpr Dtype results() const { return is_wide_float(rows) ? rows : Dtype::kBf16; }
};

// Adds `adapter_scale * (rows @ a.T) @ b.T` to a projection. The rows' values,
// both factors and `rows @ a.T` are each rounded to `backward_dtype`. Sums are in float32.
struct Adapter {
  const void* a;           // [matrices, rank, depth]
  const void* b;           // [matrices, columns, rank]
  Dtype a_dtype, b_dtype;  // f16, bf16 or f32
  int rank;                // A multiple of kRankMultiple, and 0 where there is no adapter.
  bool has_layers;         // Otherwise it has a matrix for each expert, which serves every layer.
};

// One matrix of every expert of every layer.
struct Projection : Weights {
  const float* bias;  // [matrices, columns], or null
  Adapter adapter;    // Shared experts have none.
};

// Where the activation's inputs are written for the backward pass, before any clamp.
struct Kept {
  // [all ranks' tokens, slots of a token]: each slot's row. One outside the capacity is not kept,
  // nor is a slot that is skipped. Null if nothing is kept.
  const int32_t* rows;
  const int32_t* count;  // One number. No slot names a row from it on, and those become zero.
  void *gate, *up;       // [capacity, intermediate] of `backward_dtype`
  int capacity;
  int num_tokens;  // Of `rows`. A kernel checks it, with `require_kept_rows`.
};

// Gate and up have scales of the same dtype and shape. Without a gate, `gate` is all zeros.
struct ExpertStack {
  Projection gate, up, down;
  int num_layers, num_experts, intermediate;
  Kept kept;
};

// The formulas are in jax_megamoe/moe/activations.py.
struct Activation {
  enum Kind : int32_t { kSwiGlu, kGeGlu, kSiTu, kRelu2 } kind;
  float limit, alpha, up_offset;  // SwiGLU. The limit is infinite where there is none.
  float gate_beta, up_beta;       // SiTU

  constexpr bool is_gated() const { return kind != kRelu2; }
};

struct MoeProblem {
  MoeShape shape;
  Arithmetic arithmetic;
  const void* x;                // [tokens, hidden]
  Dtype x_dtype;                // f16, bf16 or f32; with 8-bit rows, their dtype too
  const float* x_scales;        // [tokens, ceil(hidden / 128)], for 8 bits alone
  const int32_t* ids;           // [tokens, top_k]. An id that names no expert is skipped.
  const float* weights;         // [tokens, top_k]
  const uint8_t* use_shared;    // [tokens]: who passes through the shared experts. Null: everyone.
  const float* shared_weights;  // [tokens, shared experts]. Null: each is 1.
  const int32_t* layer;         // One index, which kernels clamp to each stack's layers.
  ExpertStack routed, shared;
  Activation activation;
  void* y;  // [tokens, hidden]
  Dtype y_dtype;
  // Only with adapters or kept rows: the rows' dtype if that is a float, else f16, bf16 or f32.
  Dtype backward_dtype;
  float adapter_scale;

  constexpr bool has_adapters() const {
    return routed.gate.adapter.rank || routed.up.adapter.rank || routed.down.adapter.rank;
  }

  // The shared experts' rows are kept exactly if the routed ones' are.
  constexpr bool keeps() const { return routed.kept.capacity > 0; }

  // The routed experts see the tokens of all ranks of a workspace, and the shared ones their own.
  void require_kept_rows(int num_ranks) const {
    const int64_t tokens = int64_t{num_ranks} * shape.num_tokens;
    require(!keeps() || routed.kept.num_tokens == tokens, "kept.rows must have ", tokens,
            " rows, one for each token of all ranks, got ", routed.kept.num_tokens);
  }

  template <class Predicate>
  bool all_weights(Predicate holds) const {
    const auto of = [&](const ExpertStack& stack) { return holds(stack.up) && holds(stack.down); };
    return of(routed) && (shape.num_shared == 0 || of(shared));
  }

  bool has_scales_of(Dtype dtype) const {
    return all_weights([=](const Weights& weights) { return weights.scale_dtype == dtype; });
  }

  bool is_block_fp8() const {
    return all_weights([](const Weights& weights) { return weights.is_block_fp8(); });
  }
};

// For a kernel that lacks the format.
inline std::invalid_argument no_kernel_for(const Arithmetic& arithmetic) {
  return std::invalid_argument(concat("it has no kernel for ", name_of(arithmetic.weights),
                                      " weights by ", name_of(arithmetic.rows), " rows"));
}

}  // namespace megamoe
