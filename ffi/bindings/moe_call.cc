#include "bindings/moe_call.h"

#include "bindings/weights_call.h"

namespace megamoe {
namespace {

int at_most(int most, std::string_view name, int value) {
  require(value <= most, "it takes at most ", most, " for ", name, ", got ", value);
  require(value > 0, "it needs at least 1 for ", name);
  return value;
}

int as_width(std::string_view name, int value) {
  require(value % kWidthMultiple == 0, "it needs ", name, " in multiples of ", kWidthMultiple,
          ", got ", value);
  return at_most(kMaxWidth, name, value);
}

// `prefix` starts the names of the operands, and `title` those in messages.
ExpertStack read_stack(Call& call, const std::string& prefix, const std::string& title,
                       const MoeProblem& problem, int max_experts) {
  const Arithmetic& arithmetic = problem.arithmetic;
  const int hidden = problem.shape.hidden;
  const bool is_gated = problem.activation.is_gated();
  const Buffer& up = call.operand(prefix + "up");
  const size_t rank = up.shape.size() == 3 ? 3 : 4;
  const int intermediate =
      as_width(title + "intermediate", up.extent(rank - (arithmetic.depth_first ? 1 : 2), rank));
  const int num_experts = at_most(max_experts, title + "experts", up.extent(rank - 3, rank));
  const int num_layers =
      at_most(INT32_MAX / num_experts, "layers", rank == 4 ? up.extent(0, rank) : 1);

  const Shape leading(up.shape.begin(), up.shape.end() - 2);
  const auto read = [&](const std::string& name, int columns, int depth) {
    const Weights weights =
        read_weights(call, name, leading, columns, depth, arithmetic.depth_first);
    require(weights.dtype == arithmetic.weights, "it needs matrices of one dtype, got ",
            name_of(arithmetic.weights), " and ", name_of(weights.dtype));
    require(!weights.scales || !weights.depth_first, "quantised weights must lie as [out, in]");
    const Shape bias = stacked(leading, {columns});
    return Projection{weights, call.optional_operand<float>(name + "_bias", Dtype::kF32, bias)};
  };
  const ExpertStack stack = {is_gated ? read(prefix + "gate", intermediate, hidden) : Projection{},
                             read(prefix + "up", intermediate, hidden),
                             read(prefix + "down", hidden, intermediate),
                             num_layers,
                             num_experts,
                             intermediate};
  const auto scaling = [](const Weights& w) {
    return std::tuple(w.scale_dtype, w.block_columns, w.group, bool(w.zero_points));
  };
  require(!is_gated || scaling(stack.gate) == scaling(stack.up),
          "it needs scales and zero points of one dtype and shape for gate and up");
  return stack;
}

void read_adapter(Projection& projection, Call& call, const std::string& name,
                  const ExpertStack& stack) {
  const Buffer* a = projection.columns ? call.find_operand(name + ".lora_a") : nullptr;
  if (!a) return;
  const Buffer& b = call.operand(name + ".lora_b");
  const bool has_layers = a->shape.size() == 4;
  const Shape leading =
      has_layers ? Shape{stack.num_layers, stack.num_experts} : Shape{stack.num_experts};
  const int rank = at_most(kMaxWidth, "rank", a->extent(leading.size(), leading.size() + 2));
  require(rank % kRankMultiple == 0, "it needs ranks in multiples of ", kRankMultiple, ", got ",
          rank);
  require(is_wide_float(a->dtype) && is_wide_float(b.dtype), "it needs adapters of floats");
  projection.adapter = {
      .a = a->as<const void>(a->dtype, stacked(leading, {rank, projection.depth})),
      .b = b.as<const void>(b.dtype, stacked(leading, {projection.columns, rank})),
      .a_dtype = a->dtype,
      .b_dtype = b.dtype,
      .rank = rank,
      .has_layers = has_layers};
}

Dtype read_backward_dtype(const Call& call, Dtype rows) {
  const Dtype dtype = call.dtype_attribute("backward_dtype");
  require(is_wide_float(rows) ? dtype == rows : is_wide_float(dtype), "beside rows of ",
          name_of(rows), ", backward_dtype cannot be ", name_of(dtype));
  return dtype;
}

Kept read_kept(Call& call, const std::string& prefix, const MoeProblem& problem, int intermediate,
               int num_tokens, int slots) {
  const int capacity = at_most(INT32_MAX, "kept rows", call.result(prefix + "up").extent(0, 2));
  const auto result = [&](const char* name) {
    return call.result(prefix + name).as<void>(problem.backward_dtype, {capacity, intermediate});
  };
  return {.rows = call.operand(prefix + "rows").as<const int32_t>(Dtype::kS32, {num_tokens, slots}),
          .count = call.operand(prefix + "count").as<const int32_t>(Dtype::kS32, {}),
          .gate = problem.activation.is_gated() ? result("gate") : nullptr,
          .up = result("up"),
          .capacity = capacity,
          .num_tokens = num_tokens};
}

// Adapters, and where to keep gate and up.
void read_training(MoeProblem& problem, Call& call) {
  const MoeShape& shape = problem.shape;
  ExpertStack& routed = problem.routed;
  read_adapter(routed.gate, call, "gate", routed);
  read_adapter(routed.up, call, "up", routed);
  read_adapter(routed.down, call, "down", routed);
  if (problem.has_adapters()) problem.adapter_scale = call.attribute<float>("adapter_scale");
  const Buffer* rows = call.find_operand("kept.rows");
  if (!rows && !problem.has_adapters()) return;
  problem.backward_dtype = read_backward_dtype(call, problem.arithmetic.rows);
  if (!rows) return;
  routed.kept =
      read_kept(call, "kept.", problem, shape.intermediate, rows->extent(0, 2), shape.top_k);
  if (shape.num_shared == 0) return;
  problem.shared.kept = read_kept(call, "shared.kept.", problem, shape.shared_intermediate,
                                  shape.num_tokens, shape.num_shared);
}

void read_tokens(MoeProblem& problem, Call& call) {
  const Buffer &x = call.operand("x"), &ids = call.operand("topk_ids"), &y = call.result("y");
  MoeShape& shape = problem.shape;
  const int tokens = shape.num_tokens = at_most(kMaxTokens, "tokens", x.extent(0, 2));
  shape.hidden = as_width("hidden", x.extent(1, 2));
  shape.top_k = at_most(kMaxTopK, "top_k", ids.extent(1, 2));

  if (x.dtype == problem.arithmetic.rows && !is_wide_float(x.dtype)) {
    const Shape blocks = {tokens, ceil_div(shape.hidden, kScaleBlock)};
    problem.x_scales = call.operand("x.scale").as<const float>(Dtype::kF32, blocks);
  } else {
    require(is_wide_float(x.dtype), "x cannot be ", name_of(x.dtype));
  }
  require(is_wide_float(y.dtype), "y cannot be ", name_of(y.dtype));
  problem.x = x.data, problem.x_dtype = x.dtype;
  problem.y = y.as<void>(y.dtype, x.shape), problem.y_dtype = y.dtype;
  problem.ids = ids.as<const int32_t>(Dtype::kS32, {tokens, shape.top_k});
  problem.weights = call.operand("topk_weights").as<const float>(Dtype::kF32, ids.shape);
  problem.use_shared = call.optional_operand<uint8_t>("use_shared", Dtype::kBool, {tokens});
}

}  // namespace

Activation read_activation(const Call& call) {
  const auto name = call.attribute<std::string_view>("activation");
  const auto field = [&](const char* field) { return call.attribute<float>(field); };
  if (name == "SwiGLU") {
    return {Activation::kSwiGlu, field("limit"), field("alpha"), field("up_offset")};
  }
  if (name == "SiTU") {
    return {
        .kind = Activation::kSiTu, .gate_beta = field("gate_beta"), .up_beta = field("up_beta")};
  }
  if (name == "GeGLU") return {Activation::kGeGlu};
  if (name == "ReLU2") return {Activation::kRelu2};
  throw std::invalid_argument(concat("it has no activation ", name));
}

MoeProblem read_moe_call(Call& call) {
  MoeProblem problem = {};
  problem.arithmetic = {call.operand("up").dtype, call.dtype_attribute("rows"),
                        bool(call.integer_attribute("depth_first", 0, 1))};
  problem.activation = read_activation(call);
  read_tokens(problem, call);
  MoeShape& shape = problem.shape;
  problem.routed = read_stack(call, "", "", problem, kMaxExperts);
  if (call.find_operand("shared.up")) {
    problem.shared = read_stack(call, "shared.", "shared ", problem, kMaxSharedExperts);
    problem.shared_weights = call.optional_operand<float>(
        "shared_weights", Dtype::kF32, {shape.num_tokens, problem.shared.num_experts});
  }
  shape.num_experts = problem.routed.num_experts;
  shape.intermediate = problem.routed.intermediate;
  shape.num_shared = problem.shared.num_experts;
  shape.shared_intermediate = problem.shared.intermediate;
  problem.layer = call.operand("layer").as<const int32_t>(Dtype::kS32, {});
  read_training(problem, call);
  call.require_all_operands_read();
  return problem;
}

}  // namespace megamoe
