// Rows times part of a matrix, in any format and either layout: the walk over its panels.
#pragma once

#include <algorithm>

#include "cpu/tiles.h"
#include "cpu/vector/grids.h"

namespace megamoe::cpu {
namespace {

// A slab is the area that is prefetched while the one before it is multiplied. It has long runs in
// memory, and two fit in the L2 cache.
Area slab_at(const Submatrix& weights, int column, int depth) {
  constexpr int kRunBytes = 2048;
  const auto& [matrix, whole] = weights;
  if (matrix.depth_first) return whole.part(column, whole.columns, depth, kScaleBlock);
  const int parts = ceil_div(whole.depth, kRunBytes * 8 / bits_of(matrix.dtype));
  return whole.part(column, kPanelColumns, depth,
                    round_up(ceil_div(whole.depth, parts), kScaleBlock));
}

Area first_slab(const Submatrix& weights) {
  return slab_at(weights, weights.area.first_column, weights.area.first_depth);
}

// Columns are taken along their whole depth, in order. After the last comes one with no columns.
Area slab_after(const Submatrix& weights, const Area& slab) {
  const Area& whole = weights.area;
  if (slab.end_depth() < whole.end_depth()) {
    return slab_at(weights, slab.first_column, slab.end_depth());
  }
  return slab_at(weights, slab.end_column(), whole.first_depth);
}

// What the walk over one slab fetches of the next.
struct Lookahead {
  Prefetcher codes, scales, zero_points;
};

// Calls `body(area, lookahead)` on each panel of the weights.
template <class Body>
MEGAMOE_INLINE void for_each_panel(const Submatrix& weights, const Submatrix& upcoming, Body body) {
  for (Area slab = first_slab(weights), next; slab.columns > 0; slab = next) {
    next = slab_after(weights, slab);
    const Weights& matrix = next.columns > 0 ? weights.matrix : upcoming.matrix;
    const Area ahead = next.columns > 0 ? next : first_slab(upcoming);
    Lookahead lookahead = {prefetcher_of(codes_in(matrix, ahead)),
                           prefetcher_of(grid_in(matrix, matrix.scales, matrix.scale_dtype, ahead)),
                           prefetcher_of(grid_in(matrix, matrix.zero_points, matrix.dtype, ahead))};
    for (int depth = slab.first_depth; depth < slab.end_depth(); depth += kScaleBlock) {
      for (int column = slab.first_column; column < slab.end_column(); column += kPanelColumns) {
        body(slab.part(column, kPanelColumns, depth, kScaleBlock), lookahead);
      }
    }
  }
}

// Zero points are linear, so no product sees them. A panel's codes are multiplied as they are, and
// each span's zero point times its scale and the row's sum is then taken off the totals.
MEGAMOE_OUTLINE void subtract_zero_points(const float* zero_points, const Panel& panel,
                                          const ChosenRows& rows, Totals totals) {
  const int spans = ((panel.depth - 1) >> std::countr_zero(unsigned(panel.span))) + 1;
  const int64_t stride = rows.all.product->row_block_bytes / sizeof(BlockHead);
  const BlockHead* heads =
      static_cast<BlockHead*>(rows.all.blocks) + stride * panel.block_idx * rows.all.count;
  const int first_sum = first_of_span(panel.span);
  Floats offsets[kScaleBlock / kMinGroup * kPanelVectors];
  for (int i = 0; i < spans * kPanelVectors; ++i) {
    offsets[i] = load<Floats>(zero_points + i * kLanes) * load<Floats>(panel.scales + i * kLanes);
  }
  for (int row = 0; row < rows.count; ++row) {
    const float* sums = heads[stride * rows.indices[row]].sums + first_sum;
    Floats left[kPanelVectors];
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      left[vector] = load<Floats>(totals[row] + vector * kLanes);
    }
    for (int span = 0; span < spans; ++span) {
      MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        left[vector] -= offsets[span * kPanelVectors + vector] * sums[span];
      }
    }
    MEGAMOE_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
      store(totals[row] + vector * kLanes, left[vector]);
    }
  }
}

void add_panels(const ChosenRows& rows, const Submatrix& weights, const Upcoming& upcoming,
                const TileTotals& totals) {
  const Product& product = *rows.all.product;
  const Weights& matrix = weights.matrix;
  const Preparation preparation = scales_apply_to_sums(matrix) ? Preparation{product.split_packs}
                                                               : product.dequantizing(matrix.dtype);
  const auto dequantize = preparation.dequantize;
  // None is left to apply to the sums of dequantised weights.
  PanelGrid scales(matrix, dequantize ? nullptr : matrix.scales, matrix.scale_dtype);
  PanelGrid zero_points(matrix, dequantize ? nullptr : matrix.zero_points, matrix.dtype);
  Packs room[kScaleBlock];  // The packs lie at its end, and are decoded in place.
  Packs* const packs = std::end(room) - kScaleBlock * bits_of(matrix.dtype) / 32;
  const int depth_mask = depth_multiple(matrix) - 1;
  Prefetcher idle;
  int64_t panels_left = int64_t{ceil_div(weights.area.columns, kPanelColumns)} *
                        ceil_div(weights.area.depth, kScaleBlock);
  auto factors = upcoming.factors;

  if (product.acquire) product.acquire();
  for_each_panel(
      weights, upcoming.weights, [&](const Area& area, Lookahead& next) MEGAMOE_INLINE_LAMBDA {
        const int depth = (area.depth + depth_mask) & ~depth_mask;
        Prefetcher& meanwhile = rows.count < product.busy_rows ? next.codes : idle;
        pack(matrix, area, depth, preparation.split_packs, packs, meanwhile);
        const Panel panel = {.packs = dequantize ? dequantize(matrix, area, packs) : packs,
                             .scales = scales.of(area, meanwhile),
                             .block_idx = area.first_depth / kScaleBlock,
                             .columns = area.columns,
                             .depth = depth,
                             .span = scales.span()};
        const Totals own = {totals.data + (area.first_column - weights.area.first_column),
                            totals.stride};
        product.multiply(panel, rows, own, next.codes);
        scales.advance(next.scales);
        for (std::span<const uint8_t>& factor : factors) request_share(factor, panels_left);
        --panels_left;
        if (dequantize) {  // Each depth has a line of its own, and a slab two panels or more.
          for (Prefetcher* grid : {&next.scales, &next.zero_points})
            request(*grid, kScaleBlock * kCacheLine / 2);
        }
        if (matrix.zero_points && !dequantize) {
          zero_points.advance(next.zero_points);
          subtract_zero_points(zero_points.of(area, meanwhile), panel, rows, own);
        }
      });
  if (product.release) product.release();
}

// How much of the depth, from its start, is read as streams. Any rest is taken in panels.
int streamed_depth(const ChosenRows& rows, const Submatrix& weights) {
  const auto& [matrix, area] = weights;
  const bool suits = rows.all.product->stream && rows.count <= kMostStreamRows &&
                     !matrix.depth_first && !matrix.zero_points &&
                     area.columns % kColumnStreams == 0;
  return suits ? area.depth / kScaleBlock * kScaleBlock : 0;
}

void add_product(const ChosenRows& rows, const Submatrix& weights, const Upcoming& upcoming,
                 const TileTotals& totals) {
  const auto& [matrix, area] = weights;
  const int streamed = streamed_depth(rows, weights);
  const auto part = [&](int first, int depth) -> Submatrix {
    return {matrix, {area.first_column, area.columns, area.first_depth + first, depth}};
  };
  if (streamed > 0) rows.all.product->stream(rows, part(0, streamed), upcoming.weights, totals);
  if (streamed < area.depth) {
    add_panels(rows, part(streamed, area.depth - streamed), upcoming, totals);
  }
  if (const float* outer = matrix.outer_scales) {
    std::for_each(totals[0], totals[rows.count], [factor = *outer](float& sum) { sum *= factor; });
  }
}

}  // namespace
}  // namespace megamoe::cpu
