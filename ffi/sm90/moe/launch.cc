#include "sm90/moe/launch.h"

#include <algorithm>

namespace megamoe::moe {
namespace {

// Keeps every 32-bit index of a launch far from overflow.
constexpr int64_t kMaxIndex = int64_t{1} << 30;
constexpr int kDefaultBand = 8, kMaxBand = 64, kMaxLead = 1024, kMaxWindow = 1 << 16;
constexpr int kMaxAdapterRank = 512;
// Scratch is sized without a device.
constexpr int kUsualBlocks = 132;
// With more tokens, the results that no slot asks for cost more than sorting does.
constexpr int kMostUnsortedTokens = 8;
// With more slots, one more barrier costs less than each block's counting them all.
constexpr int kMostSlotsCountedAlone = 1 << 14;

Routing routing_for(const MoeProblem& problem, int num_peers, std::string_view name) {
  const MoeShape& shape = problem.shape;
  // Only a route says where its slot is kept.
  const Routing for_few = problem.keeps() ? Routing::kSorted : Routing::kUnsorted;
  if (name == "sorted") return Routing::kSorted;
  if (name == "sorted_together") return Routing::kSortedTogether;
  if (name == "unsorted") {
    require(!num_peers && shape.num_tokens <= kFewRows, "unsorted routing takes up to ", kFewRows,
            " tokens, and no workspace");
    return for_few;
  }
  require(name == "auto", "it has no routing '", name, "'");
  if (!num_peers && shape.num_tokens <= kMostUnsortedTokens) return for_few;
  const int64_t slots = int64_t{std::max(num_peers, 1)} * shape.num_tokens * shape.top_k;
  return slots <= kMostSlotsCountedAlone ? Routing::kSorted : Routing::kSortedTogether;
}

// The row tiles whose gate-and-up tiles are enough for all the blocks.
int row_tiles_in_flight(const Variant& variant, const MoeProblem& problem, int blocks) {
  const int width = variant.tiling.columns / (problem.activation.is_gated() ? 2 : 1);
  const int column_tiles = ceil_div(problem.shape.intermediate, width);
  return ceil_div(blocks / variant.tiling.cluster_size, column_tiles);
}

bool is_indexable(const Sizing& sizing) {
  const MoeShape& shape = sizing.shape;
  const int widths = shape.hidden + std::max(shape.intermediate, shape.shared_intermediate);
  const int64_t rows = sizing.row_tiles() * sizing.tile_rows;
  const int64_t tickets =
      sizing.row_tiles() * (ceil_div(widths, kWidthMultiple) + sizing.low_width / kRankMultiple);
  return std::max({rows, tickets, int64_t{shape.num_tokens} * shape.hidden / 16}) <= kMaxIndex;
}

int64_t bytes_for(const Sizing& sizing) {
  Arena arena(nullptr);
  Buffers::in(arena, sizing);
  return arena.bytes();
}

// A call may be cut into chunks, whose launches take turns in the same scratch. This sizes one.
Sizing sizing_for(const Variant& variant, const MoeProblem& problem, int num_peers,
                  const Tuning& tuning) {
  const MoeShape& shape = problem.shape;
  problem.require_kept_rows(std::max(num_peers, 1));
  require(tuning.band <= kMaxBand && tuning.lead <= kMaxLead && tuning.window <= kMaxWindow,
          "band is at most ", kMaxBand, ", lead at most ", kMaxLead, " and window at most ",
          kMaxWindow);
  const int band = tuning.band > 0 ? tuning.band : kDefaultBand;
  // Loaders are a tile ahead of the math. Beyond them lie a band that is being copied, and slack.
  const int usual_window = 2 * row_tiles_in_flight(variant, problem, kUsualBlocks) + 2 * band;
  Sizing sizing = {.shape = shape,
                   .form = variant.row_form,
                   .routing = routing_for(problem, num_peers, tuning.routing),
                   .num_peers = num_peers,
                   .tile_rows = variant.tiling.rows * variant.tiling.cluster_size,
                   .band = band,
                   .window = tuning.window > 0 ? int(tuning.window) * band : usual_window,
                   .splits_blocks = variant.splits_blocks,
                   .low_width = low_width(problem.routed)};
  // Ranks of a workspace exchange all their tokens at once, so they take no chunks. Others take
  // even ones, in multiples of 16 tokens so that every operand stays aligned.
  for (int chunks = 2; !num_peers && sizing.shape.num_tokens > 16; chunks += 1 + chunks / 16) {
    if (is_indexable(sizing) && bytes_for(sizing) <= tuning.scratch_budget) break;
    sizing.shape.num_tokens = round_up(ceil_div(shape.num_tokens, chunks), 16);
  }
  require(is_indexable(sizing),
          "too many tokens for one exchange between ranks: ", shape.num_tokens);
  return sizing;
}

// Far enough ahead that a band's gate-and-up tiles have finished when its first down tile is taken.
// Few rows for each expert all stay in L2, so there all of gate-and-up may as well go first.
int default_lead(const Sizing& sizing, int in_flight) {
  const MoeShape& shape = sizing.shape;
  if (int64_t{shape.num_tokens} * shape.top_k <= 32 * shape.num_experts) return kMaxLead;
  return 1 + ceil_div(3 * in_flight, 4 * sizing.band);
}

// Whole bands, since each block's first tile may be any of a band's. No more than the pool holds,
// since the math warps that fetch these rows cannot wait for a place.
int first_row_tiles(const Sizing& sizing, int in_flight) {
  return std::min(std::max(in_flight / sizing.band, 1) * sizing.band, sizing.pool_tiles());
}

MoeProblem chunk_of(MoeProblem problem, int64_t first, int count) {
  const MoeShape& shape = problem.shape;
  const int64_t element = first * shape.hidden;
  problem.x = static_cast<const uint8_t*>(problem.x) + element * bytes_of(problem.x_dtype);
  problem.y = static_cast<uint8_t*>(problem.y) + element * bytes_of(problem.y_dtype);
  problem.ids += first * shape.top_k;
  problem.weights += first * shape.top_k;
  if (problem.x_scales) problem.x_scales += first * ceil_div(shape.hidden, kScaleBlock);
  if (problem.use_shared) problem.use_shared += first;
  if (problem.shared_weights) problem.shared_weights += first * shape.num_shared;
  if (problem.routed.kept.rows) problem.routed.kept.rows += first * shape.top_k;
  if (problem.shared.kept.rows) problem.shared.kept.rows += first * shape.num_shared;
  // The first chunk zeroes the unused rows for all.
  if (first > 0) problem.routed.kept.count = problem.shared.kept.count = nullptr;
  problem.shape.num_tokens = std::min<int64_t>(count, shape.num_tokens - first);
  return problem;
}

RowMaps map_rows(const TiledRows& rows, const Variant& variant) {
  const auto in_boxes_of = [&](uint32_t box_rows) {
    return hw::make_tensor_map(
        {rows.codes, 1, uint64_t(rows.capacity), uint64_t(rows.row_bytes), box_rows});
  };
  return {in_boxes_of(variant.tiling.rows), in_boxes_of(kFewRows)};
}

// Each expert is a matrix of its own, so a box past its edge reads zeros and not the next expert.
hw::TensorMap map_weights(const Weights& weights, uint64_t matrices, const Variant& variant) {
  const uint64_t columns = weights.columns, depth = weights.depth, bits = bits_of(weights.dtype);
  if (weights.depth_first) {
    return hw::make_tensor_map({weights.codes, matrices, depth, columns * bits / 8, kSquareBox});
  }
  return hw::make_tensor_map({weights.codes, matrices, columns, depth * bits / 8,
                              uint32_t(variant.tiling.columns / 2),
                              uint32_t(variant.weight_bytes)});
}

void map_operands(Params& params, const Variant& variant) {
  params.pool_maps = map_rows(params.buffers.pool, variant);
  for (int idx : {kShared, kRouted}) {
    const ExpertStack& stack = params.stack(idx);
    if (stack.num_experts == 0) continue;
    const int matrices = stack.num_layers * stack.num_experts;
    const Weights& first_half = params.problem.activation.is_gated() ? stack.gate : stack.up;
    params.maps[idx] = {map_weights(first_half, matrices, variant),
                        map_weights(stack.up, matrices, variant),
                        map_weights(stack.down, matrices, variant),
                        map_rows(params.buffers.intermediates[idx], variant)};
  }
}

void use_workspace(Params& params, const PeerRank& peer) {
  const MoeShape& shape = params.problem.shape;
  const Arithmetic& arithmetic = params.problem.arithmetic;
  Arena arena(peer.peers.workspaces[peer.peers.rank]);
  params.buffers.exchange = Exchange::in_workspace(arena, peer.peers.size, peer.capacity);
  require(arena.bytes() == peer.bytes, "the workspace was not made for mega_moe");
  require(shape.num_tokens <= peer.capacity[0] && shape.hidden <= peer.capacity[1] &&
              shape.top_k <= peer.capacity[2],
          "the workspace is too small for this call");
  params.peers = peer.peers;
  params.peers.signature =
      call_signature({shape.num_tokens, shape.hidden, shape.top_k, shape.num_experts,
                      shape.intermediate, int(arithmetic.weights), int(arithmetic.rows)});
}

}  // namespace

Variants all_variants() {
  Variants variants;
  add_block_fp8_variants(variants);
  add_float_variants(variants);
  add_decoded_variants(variants);
  add_folded_variants(variants);
  return variants;
}

Variants variants_for(const MoeProblem& problem) {
  Variants variants = all_variants();
  std::erase_if(variants,
                [&](const Variant* variant) { return !variant->takes(problem.arithmetic); });
  if (variants.empty()) throw no_kernel_for(problem.arithmetic);
  variants.front()->require_scales(problem);
  require(!(problem.keeps() || problem.has_adapters()) || is_16_bit(problem.backward_dtype),
          "it neither keeps gate and up nor multiplies adapters in float32");
  const ExpertStack& routed = problem.routed;
  const int rank =
      std::max({routed.gate.adapter.rank, routed.up.adapter.rank, routed.down.adapter.rank});
  require(rank <= kMaxAdapterRank, "it takes adapters up to rank ", kMaxAdapterRank, ", got ",
          rank);
  return variants;
}

int64_t scratch_bytes(const Variant& variant, const MoeProblem& problem, int num_peers,
                      const Tuning& tuning) {
  return bytes_for(sizing_for(variant, problem, num_peers, tuning));
}

int64_t workspace_bytes(int num_ranks, int max_tokens, int hidden, int top_k) {
  require(max_tokens <= kMaxTokens && hidden <= kMaxWidth && top_k <= kMaxTopK,
          "a workspace takes max_tokens up to ", kMaxTokens, ", hidden up to ", kMaxWidth,
          " and top_k up to ", kMaxTopK, ", got ", max_tokens, ", ", hidden, " and ", top_k);
  Arena arena(nullptr);
  Exchange::in_workspace(arena, num_ranks, {max_tokens, hidden, top_k});
  return arena.bytes();
}

void preload() {
  for (const Variant* variant : all_variants()) variant->preload();
}

void launch(hw::Stream& stream, const Variant& variant, const MoeProblem& problem, Scratch scratch,
            const PeerRank* peer, const Tuning& tuning, const TimelineBuffer& timeline) {
  const Sizing sizing = sizing_for(variant, problem, peer ? peer->peers.size : 0, tuning);
  const int blocks = variant.resident_blocks(stream);
  require(!timeline.events || blocks <= kTimelineBlocks, "too many SMs for a timeline");
  Arena arena(scratch.data);
  Params params = {};
  params.problem = problem;
  params.buffers = Buffers::in(arena, sizing);
  scratch.require_at_least(arena.bytes());
  if (peer) use_workspace(params, *peer);
  map_operands(params, variant);
  params.timeline = timeline;
  params.routing = sizing.routing;
  params.band = sizing.band;
  const int in_flight = row_tiles_in_flight(variant, problem, blocks);
  params.first_row_tiles = first_row_tiles(sizing, in_flight);
  params.lead = tuning.lead < 0 ? default_lead(sizing, in_flight) : tuning.lead;
  params.reads_x_in_place = problem.x_dtype == problem.arithmetic.rows &&
                            !variant.row_form.permuted && !peer && params.sorts();

  for (int first = 0; first < problem.shape.num_tokens; first += sizing.shape.num_tokens) {
    params.problem = chunk_of(problem, first, sizing.shape.num_tokens);
    variant.launch(stream, blocks, params);
  }
}

}  // namespace megamoe::moe
