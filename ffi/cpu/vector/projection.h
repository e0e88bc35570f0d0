// Rows times part of a matrix, in any format and either layout: the walk over its panels.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/tiles.h"
#include "cpu/vector/packs.h"
#include "cpu/vector/scales.h"
#include "cpu/vector/zero_points.h"

namespace megamoe::cpu {
namespace {

// A slab is the area that is prefetched while the one before it is multiplied. It has long runs in
// memory, and two fit in the L2 cache.
class Slabs {
 public:
  explicit Slabs(const Submatrix& weights) : whole_(weights.area) {
    if (weights.matrix.depth_first) {
      width_ = whole_.columns, depth_ = kScaleBlock;
    } else {
      const int parts = ceil_div(whole_.depth, kRunBytes * 8 / bits_of(weights.matrix.dtype));
      width_ = kPanelColumns, depth_ = round_up(ceil_div(whole_.depth, parts), kScaleBlock);
    }
  }

  Area first() const { return at(whole_.first_column, whole_.first_depth); }

  // Columns are taken along their whole depth, in order.
  std::optional<Area> after(const Area& slab) const {
    if (slab.end_depth() < whole_.end_depth()) return at(slab.first_column, slab.end_depth());
    if (slab.end_column() < whole_.end_column()) return at(slab.end_column(), whole_.first_depth);
    return std::nullopt;
  }

 private:
  static constexpr int kRunBytes = 2048;

  Area at(int column, int depth) const { return whole_.part(column, width_, depth, depth_); }

  const Area whole_;
  int width_, depth_;
};

class Projector {
 public:
  Projector(const Product& product, const ChosenRows& rows, const Submatrix& weights, Totals totals)
      : product_(product),
        rows_(rows),
        matrix_(weights.matrix),
        first_column_(weights.area.first_column),
        totals_(totals),
        packer_(weights.matrix, product.split_packs),
        scales_(product.dequantize ? kUnscaled : weights.matrix),
        zero_points_(weights.matrix) {
    if (product.acquire) product.acquire();
  }

  ~Projector() {
    if (product_.release) product_.release();
  }

  void add_slab(const Area& slab, Lookahead next) {
    for (int depth = slab.first_depth; depth < slab.end_depth(); depth += kScaleBlock) {
      for (int column = slab.first_column; column < slab.end_column(); column += kPanelColumns) {
        add_panel(slab.part(column, kPanelColumns, depth, kScaleBlock), next.codes);
        next.request_scales(scales_.bytes_in_panel());
      }
    }
  }

 private:
  MEGAMOE_INLINE void add_panel(const Area& area, Prefetcher& prefetcher) {
    const int depth = (area.depth + depth_mask_) & ~depth_mask_;
    Prefetcher& meanwhile = rows_.count < product_.busy_rows ? prefetcher : idle_;
    void* packs = packer_.pack(area, depth, meanwhile);
    const Panel panel = {
        .packs = product_.dequantize ? product_.dequantize(matrix_, area, packs) : packs,
        .scales = scales_.of(area, meanwhile),
        .block_idx = area.first_depth / kScaleBlock,
        .columns = area.columns,
        .depth = depth,
        .span = scales_.span()};
    const Totals totals = {totals_.data + (area.first_column - first_column_), totals_.stride};
    product_.multiply(panel, rows_, totals, prefetcher);
    if (matrix_.zero_points && !product_.dequantize)
      zero_points_.subtract(area, panel, rows_, totals);
  }

  static constexpr Weights kUnscaled = {};

  const Product& product_;
  const ChosenRows& rows_;
  const Weights& matrix_;
  const int depth_mask_ = depth_multiple(matrix_) - 1;
  const int first_column_;
  const Totals totals_;
  Prefetcher idle_;
  Packer packer_;
  PanelScales scales_;
  PanelZeroPoints zero_points_;
};

Totals zeros_in(float* room, int num_rows, int num_columns) {
  const Totals totals = {room, round_up(num_columns, kPanelColumns)};
  std::fill(totals[0], totals[num_rows], 0.0f);
  return totals;
}

// Leaves out the outer scale. Also starts to fetch `upcoming`, which the next call will read.
MEGAMOE_OUTLINE void add_product(const Product& product, const ChosenRows& rows,
                                 const Submatrix& weights, const Submatrix& upcoming,
                                 Totals totals) {
  Projector projector(product, rows, weights, totals);
  const Slabs slabs(weights);
  for (std::optional<Area> slab = slabs.first(), next; slab; slab = next) {
    next = slabs.after(*slab);
    projector.add_slab(*slab, next ? Lookahead(weights.matrix, *next)
                                   : Lookahead(upcoming.matrix, Slabs(upcoming).first()));
  }
}

// The whole product, as new totals in `room`.
Totals project(const Product& product, const ChosenRows& rows, const Submatrix& weights,
               const Submatrix& upcoming, float* room) {
  const Totals totals = zeros_in(room, rows.count, weights.area.columns);
  add_product(product, rows, weights, upcoming, totals);
  if (const float* outer = weights.matrix.outer_scales) {
    std::for_each(totals[0], totals[rows.count], [factor = *outer](float& sum) { sum *= factor; });
  }
  return totals;
}

// Adds `terms[row * stride + column]`.
void add_terms(Totals totals, int num_rows, int num_columns, const float* terms, int64_t stride) {
  for (int row = 0; row < num_rows; ++row, terms += stride) {
    for (int column = 0; column < num_columns; ++column) totals[row][column] += terms[column];
  }
}

}  // namespace
}  // namespace megamoe::cpu
