// The expert layer, on one to eight ranks, in every variant that takes each case.
#include "cases.h"
#include "moe_reference.h"
#include "sm90/moe/launch.h"

namespace megamoe::cases {
namespace {

constexpr int kSharedIntermediate = 192, kEventsPerWarp = 16;

struct Case {
  Storage storage;
  Dtype rows, x = kBf16, y = kF32;
  int num_tokens = 150, hidden = 448, intermediate = 320;
  int num_experts = 3, top_k = 2, num_shared = 0, num_peers = 0;
  bool has_biases = false;
  bool keeps = false;  // On one rank, with no shared experts.
  int rank = 0;
  Dtype factors = kF32;
  bool is_deserted = false;  // Only rank 0 makes the call.
  Activation activation = {.kind = Activation::kSwiGlu, .limit = INFINITY, .alpha = 1};
  const char* routing = "auto";
  int64_t band = 0, window = 0, scratch_budget = int64_t{3} << 30;

  int num_ranks() const { return std::max(num_peers, 1); }
  int all_experts() const { return num_ranks() * num_experts; }
  Arithmetic arithmetic() const { return {storage.codes, rows, storage.depth_first}; }
  Dtype backward() const { return rows == kE4m3 ? x : rows; }
  ExpertForm form(int of_rank) const {
    return {storage, rows, has_biases, activation, backward(), factors, of_rank};
  }
};

// What one rank passes in one call.
struct Tokens {
  Array x, x_scales, ids, weights, use_shared, shared_weights, y;
  Array kept_rows, kept_gate, kept_up;

  explicit Tokens(const Case& c) : x(random_codes(c.x, c.num_tokens * c.hidden)), y(c.y, x.size) {
    if (c.x == kE4m3)
      x_scales = random_scales(c.num_tokens * ceil_div(c.hidden, 128), 1 / typical_code(c.x));
    // Skewed towards the first experts, and with some ids that name none.
    ids = Array(kS32, c.num_tokens * c.top_k, [&](size_t slot) {
      if (slot % 23 == 5) return slot % 2 ? -1 : c.all_experts();
      return int(std::pow(uniform(0, 1), 2) * c.all_experts());
    });
    weights = random_scales(ids.size, 0.5);
    if (c.keeps) {
      // In reverse. The first two slots have no row, so the last row is unused.
      kept_rows = Array(kS32, ids.size,
                        [&](size_t slot) { return slot < 2 ? ids.size : ids.size - 1 - slot; });
      const auto before = [&] {
        return Array(c.backward(), (ids.size - 1) * c.intermediate,
                     [&](size_t idx) { return idx / c.intermediate == ids.size - 2 ? NAN : 0; });
      };
      kept_gate = before(), kept_up = before();
    }
    if (c.num_shared == 0) return;
    use_shared = Array(kBool, c.num_tokens, [](size_t token) { return token % 5 != 1; });
    shared_weights = random_scales(c.num_tokens * c.num_shared, 0.5);
  }
};

class Layer {
 public:
  Layer(const Case& c, const moe::Variant& variant)
      : c_(c),
        variant_(variant),
        peers_(make_workspace(c.num_peers,
                              moe::workspace_bytes(c.num_ranks(), c.num_tokens, c.hidden, c.top_k),
                              {c.num_tokens, c.hidden, c.top_k})),
        shared_(c.form(0), c.num_shared, c.hidden, kSharedIntermediate) {
    for (int rank = 0; rank < c.num_ranks(); ++rank) {
      routed_.emplace_back(c.form(c.rank), c.num_experts, c.hidden, c.intermediate);
    }
  }

  Peers& peers_of(int rank) { return peers_[rank].peers; }

  void enqueue(int rank, const Tokens& tokens) const {
    MoeProblem problem = {
        .shape = {c_.num_tokens, c_.hidden, c_.top_k, c_.num_experts, c_.intermediate,
                  c_.num_shared, c_.num_shared ? kSharedIntermediate : 0},
        .arithmetic = c_.arithmetic(),
        .x = tokens.x.data,
        .x_dtype = c_.x,
        .x_scales = tokens.x_scales.floats(),
        .ids = tokens.ids.ints(),
        .weights = tokens.weights.floats(),
        .use_shared = tokens.use_shared.data,
        .shared_weights = tokens.shared_weights.floats(),
        .layer = device_int(kLayer),
        .routed = routed_[rank].native(),
        .shared = c_.num_shared ? shared_.native() : ExpertStack{},
        .activation = c_.activation,
        .y = tokens.y.data,
        .y_dtype = c_.y,
        .backward_dtype = c_.backward(),
        .adapter_scale = kAdapterScale};
    if (c_.keeps) {
      problem.routed.kept = {tokens.kept_rows.ints(),  device_int(tokens.ids.size - 2),
                             tokens.kept_gate.data,    tokens.kept_up.data,
                             int(tokens.ids.size) - 1, c_.num_tokens};
    }
    variant_.require_scales(problem);
    const moe::Tuning tuning = {.scratch_budget = c_.scratch_budget,
                                .band = c_.band,
                                .lead = -1,
                                .window = c_.window,
                                .routing = c_.routing};
    const Array scratch(kU8, moe::scratch_bytes(variant_, problem, c_.num_peers, tuning));
    TimelineBuffer timeline = {};
    if (variant_.tiling.records_timeline) {
      const size_t events = kTimelineBlocks * kTimelineWarps * kEventsPerWarp;
      timeline = {static_cast<hw::Bytes16*>(executor::allocate(events * sizeof(hw::Bytes16))),
                  kEventsPerWarp};
    }
    executor::settings.device = rank;
    hw::Stream stream = {};
    moe::launch(stream, variant_, problem, {scratch.data, int64_t(scratch.size)},
                c_.num_peers ? &peers_[rank] : nullptr, tuning, timeline);
  }

  Doubles reference(const Tokens& tokens) const {
    Doubles want(tokens.x.size);
    for (int token = 0; token < c_.num_tokens; ++token) {
      const Doubles row = row_of(tokens, token);
      double* sums = &want[token * c_.hidden];
      for (int slot = token * c_.top_k; slot < (token + 1) * c_.top_k; ++slot) {
        const int id = tokens.ids[slot];
        if (id < 0 || id >= c_.all_experts()) continue;
        routed_[id / c_.num_experts].add_result(id % c_.num_experts, tokens.weights[slot], row,
                                                sums);
      }
      for (int expert = 0; expert < c_.num_shared && tokens.use_shared[token]; ++expert) {
        shared_.add_result(expert, tokens.shared_weights[token * c_.num_shared + expert], row,
                           sums);
      }
    }
    return want;
  }

  // `project` is RandomExperts::gate or up. Rows that no slot names are zero.
  template <class Project>
  Doubles kept_reference(const Tokens& tokens, Project project) const {
    Doubles want(tokens.kept_up.size);
    for (size_t slot = 2; slot < tokens.ids.size; ++slot) {
      const int id = tokens.ids[slot];
      if (id < 0 || id >= c_.num_experts) continue;
      std::ranges::copy((routed_[0].*project)(id, row_of(tokens, slot / c_.top_k)),
                        &want[size_t(tokens.kept_rows[slot]) * c_.intermediate]);
    }
    return want;
  }

 private:
  Doubles row_of(const Tokens& tokens, int token) const {
    Doubles row(c_.hidden);
    for (int idx = 0; idx < c_.hidden; ++idx) {
      const int block = token * ceil_div(c_.hidden, 128) + idx / 128;
      row[idx] = tokens.x[token * c_.hidden + idx] * tokens.x_scales.or_else(block, 1);
    }
    if (c_.x != kE4m3) round_row(row, c_.rows);
    return row;
  }

  const Case& c_;
  const moe::Variant& variant_;
  std::vector<PeerRank> peers_;
  std::vector<RandomExperts> routed_;
  RandomExperts shared_;
};

void run(const Case& c, const moe::Variant& variant, Comparison& comparison) {
  const Layer layer(c, variant);
  // With a workspace each rank calls twice, so that the second call finds what the first left.
  std::vector<Tokens> calls;
  for (int call = 0; call < std::max(2 * c.num_peers, 1); ++call) {
    layer.enqueue(call % c.num_ranks(), calls.emplace_back(c));
  }
  executor::synchronize();
  for (const Tokens& tokens : calls) comparison.add(tokens.y, layer.reference(tokens));
  if (!c.keeps) return;
  comparison.add(calls[0].kept_up, layer.kept_reference(calls[0], &RandomExperts::up));
  if (!c.activation.is_gated()) return;
  comparison.add(calls[0].kept_gate, layer.kept_reference(calls[0], &RandomExperts::gate));
}

// The call ends, blames the missing rank, and gives NaN.
void run_deserted(const Case& c, const moe::Variant& variant, Comparison& comparison) {
  Layer layer(c, variant);
  layer.peers_of(0).timeout_ns = 100'000;
  const Tokens tokens(c);
  std::fill_n(tokens.y.floats(), tokens.y.size, 0);
  layer.enqueue(0, tokens);
  executor::synchronize();
  require(*layer.peers_of(0).status == Failure::code(Failure::kNeverArrived, 1),
          "rank 1 is not blamed");
  comparison.add(Array(kF32, tokens.y.size, [&](size_t idx) { return std::isnan(tokens.y[idx]); }),
                 Doubles(tokens.y.size, 1));
}

void in_each_variant(const std::string& label, const Case& c) {
  for (const moe::Variant* variant : moe::all_variants()) {
    if (!variant->takes(c.arithmetic())) continue;
    run_case(concat("moe ", c.storage.name(), " x ", short_name(c.rows), " ", variant->tiling.name,
                    ", ", label),
             kRounded, [&](Comparison& comparison) {
               (c.is_deserted ? run_deserted : run)(c, *variant, comparison);
             });
  }
}

// The handlers refuse such a call. Given to the kernels for `usual`, it must stop them.
void has_no_case(const std::string& label, const Case& usual, const Case& c) {
  for (const moe::Variant* variant : moe::all_variants()) {
    if (!variant->takes(usual.arithmetic())) continue;
    run_case(concat("moe ", variant->tiling.name, ", ", label), kExact,
             [&](Comparison& comparison) {
               std::string outcome = "it came to an end";
               try {
                 run(c, *variant, comparison);
               } catch (const std::exception& fault) {
                 outcome = fault.what();
               }
               require(outcome.find("trap") != outcome.npos, "it did not trap: ", outcome);
               comparison.add(Array(kF32, 1, [](size_t) { return 1; }), Doubles(1, 1));
             });
  }
}

void values_with_no_case() {
  const Case usual = {.storage = {kS8, kF32, 1, 64}, .rows = kBf16, .num_tokens = 9, .hidden = 128};
  Case activation = usual, codes = usual, tokens = usual;
  activation.activation.kind = Activation::Kind(-1);
  codes.storage.codes = kE5m2;
  tokens.x = kE5m2;
  has_no_case("an unknown activation", usual, activation);
  has_no_case("an unknown type of codes", usual, codes);
  has_no_case("an unknown dtype of tokens", usual, tokens);
}

void several_shapes(Storage storage, Dtype rows) {
  in_each_variant("150 tokens", {.storage = storage, .rows = rows});
  in_each_variant(
      "5 tokens unsorted, shared, biases, clamped",
      {.storage = storage,
       .rows = rows,
       .y = kBf16,
       .num_tokens = 5,
       .num_shared = 1,
       .has_biases = true,
       .activation = {.kind = Activation::kSwiGlu, .limit = 1.5, .alpha = 1.702, .up_offset = 1}});
  in_each_variant("2 ranks", {.storage = storage,
                              .rows = rows,
                              .num_tokens = 70,
                              .hidden = 256,
                              .intermediate = 128,
                              .num_experts = 2,
                              .num_shared = 1,
                              .num_peers = 2});
  in_each_variant("2880 deep, float32 -> float16", {.storage = storage,
                                                    .rows = rows,
                                                    .x = kF32,
                                                    .y = kF16,
                                                    .num_tokens = 12,
                                                    .hidden = 2880,
                                                    .intermediate = 64,
                                                    .num_experts = 2});
}

void other_formats() {
  const Case formats[] = {
      {.storage = kBlockFp8, .rows = kE4m3, .x = kE4m3},
      {.storage = {.codes = kBf16, .depth_first = true}, .rows = kBf16},
      {.storage = {kF16}, .rows = kF16, .x = kF32},
      {.storage = {.codes = kF16, .depth_first = true}, .rows = kF16, .x = kF16, .y = kF16},
      {.storage = kMxfp4, .rows = kE4m3, .x = kE4m3},
      {.storage = kMxfp4, .rows = kF16, .x = kF16},
      {.storage = {kS4, kBf16, 1, 32}, .rows = kBf16},
      {.storage = {kS4, kF16, 1, 128}, .rows = kF16},
      {.storage = kBlockFp8, .rows = kBf16},
      {.storage = kBlockFp8, .rows = kF16},
      {.storage = {kS8, kBf16, 1, 64}, .rows = kF16},
      {.storage = kNvfp4, .rows = kF16},
      {.storage = with_zero_points(kS4, kF32, 64), .rows = kBf16},
      {.storage = with_zero_points(kS4, kF16, 32), .rows = kF16},
      {.storage = with_zero_points(kS8, kBf16, 32), .rows = kBf16},
      {.storage = with_zero_points(kS8, kF32, 512), .rows = kF16},
  };
  bool is_situ = false;
  for (Case c : formats) {
    is_situ = !is_situ;
    c.num_tokens = 90, c.hidden = 320, c.intermediate = 192, c.num_shared = 2;
    c.has_biases = true, c.routing = "sorted_together";
    c.activation = {
        .kind = is_situ ? Activation::kSiTu : Activation::kGeGlu, .gate_beta = 4, .up_beta = 25};
    in_each_variant(
        concat("x in ", short_name(c.x), ", sorted together, ", is_situ ? "SiTU" : "GeGLU"), c);
  }
}

// Every kernel has its own copy of this code, and those for e4m3 rows have one for each dtype of x.
void training() {
  const Case formats[] = {
      {.storage = kBlockFp8, .rows = kE4m3},
      {.storage = kBlockFp8, .rows = kE4m3, .x = kF16, .factors = kBf16},
      {.storage = {kBf16}, .rows = kBf16},
      {.storage = {kF16}, .rows = kF16, .factors = kF16},
      {.storage = kMxfp4, .rows = kE4m3},
      {.storage = kMxfp4, .rows = kE4m3, .x = kF16, .factors = kF16},
      {.storage = with_zero_points(kS4, kBf16, 64), .rows = kBf16},
      {.storage = kNvfp4, .rows = kF16, .factors = kBf16},
      {.storage = {kS8, kF32, 1, 64}, .rows = kBf16, .factors = kBf16},
      {.storage = kBlockFp8, .rows = kF16},
  };
  for (Case c : formats) {
    c.num_tokens = 40, c.hidden = 192, c.intermediate = 192, c.num_experts = 2;
    c.keeps = true, c.rank = c.factors == kF32 ? 8 : 24;
    if (c.factors != kF32) c.activation = {Activation::kRelu2};
    in_each_variant(concat("kept, adapters of ", short_name(c.factors),
                           c.activation.is_gated() ? "" : ", no gate"),
                    c);
  }
  in_each_variant("adapters on 2 ranks", {.storage = kMxfp4,
                                          .rows = kE4m3,
                                          .num_tokens = 9,
                                          .hidden = 128,
                                          .intermediate = 64,
                                          .num_shared = 1,
                                          .num_peers = 2,
                                          .rank = 8});
  in_each_variant("adapters, 1 token", {.storage = kMxfp4,
                                        .rows = kBf16,
                                        .num_tokens = 1,
                                        .hidden = 1088,
                                        .intermediate = 64,
                                        .rank = 8});
}

}  // namespace

void moe_cases() {
  several_shapes(kBlockFp8, kE4m3);
  several_shapes({kBf16}, kBf16);
  several_shapes(kMxfp4, kE4m3);
  several_shapes(kMxfp4, kBf16);
  several_shapes({kS8, kF32, 1, 512}, kBf16);
  several_shapes(kNvfp4, kBf16);
  several_shapes(with_zero_points(kS4, kBf16, 128), kBf16);
  other_formats();
  training();
  values_with_no_case();
  in_each_variant("pool reused", {.storage = kBlockFp8,
                                  .rows = kE4m3,
                                  .num_tokens = 600,
                                  .hidden = 128,
                                  .intermediate = 128,
                                  .band = 1,
                                  .window = 2});
  in_each_variant("8 of 300 experts", {.storage = kBlockFp8,
                                       .rows = kE4m3,
                                       .x = kF16,
                                       .num_tokens = 9,
                                       .hidden = 64,
                                       .intermediate = 64,
                                       .num_experts = 300,
                                       .top_k = 8});
  in_each_variant("in chunks", {.storage = kMxfp4,
                                .rows = kE4m3,
                                .num_tokens = 40,
                                .hidden = 128,
                                .intermediate = 64,
                                .scratch_budget = 1});
  in_each_variant("a rank never comes", {.storage = kMxfp4,
                                         .rows = kE4m3,
                                         .num_tokens = 9,
                                         .hidden = 128,
                                         .num_peers = 2,
                                         .is_deserted = true});
  in_each_variant("8 ranks", {.storage = kMxfp4,
                              .rows = kE4m3,
                              .num_tokens = 9,
                              .hidden = 128,
                              .intermediate = 64,
                              .num_peers = 8});
}

}  // namespace megamoe::cases
