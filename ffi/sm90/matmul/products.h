// The math warps' half of the main loop's Format: one Product for each way to multiply a stage.
//
// A kernel holds the loops of all Products that fit its tile and picks one for each call, so the
// scheduler, the epilogue and the communication are compiled once for all formats.
#pragma once

#include "sm90/block_scaled.h"
#include "sm90/matmul/params.h"

namespace megamoe::matmul {

template <hw::Major kMajor>
DEVICE uint64_t slice_of(BoxDescriptor b, int idx) {
  return kMajor == hw::Major::kDepth ? b.slice(idx) : b.transposed_slice(idx);
}

// 16-bit and int8 products with no scale along k stay in the accumulator to the end. One wgmma
// spans the whole tile, and the next step's are issued before this step's have finished.
template <Dtype kType, hw::Major kMajor>
struct Unscaled {
  static constexpr bool kOverlapsSteps = true;

  template <class Total, int kHalves, int kValues, class Scales, class Release>
  static DEVICE void multiply(Total (&totals)[kHalves][kValues], BoxDescriptor a,
                              const BoxDescriptor (&b)[2], const Scales&, int, Release&& release) {
    auto& whole = reinterpret_cast<Total(&)[kHalves * kValues]>(totals);
    hw::wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < BoxDescriptor::kSlices; ++slice) {
      hw::wgmma<kType, kType, kMajor>(whole, a.slice(slice), slice_of<kMajor>(b[0], slice), true);
    }
    hw::wgmma_commit();
    hw::wgmma_wait<1>();
    release();
  }
};

// As BlockScaled, but with a scale for every column, and kGroups of them in a step.
template <Dtype kA, Dtype kB, hw::Major kMajor, int kGroups, bool kScalesRows = true>
struct GroupScaled {
  static constexpr bool kOverlapsSteps = false;

  template <int kValues, class Scales, class Release>
  static DEVICE void multiply(float (&totals)[1][kValues], BoxDescriptor a,
                              const BoxDescriptor (&b)[2], const Scales& scales, int first_row,
                              Release&& release) {
    constexpr int kRows = std::extent_v<decltype(scales.rows)> / 2;
    constexpr int kSlices = BoxDescriptor::kSlices / kGroups;
    float product[kValues];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      hw::pin(product);
      hw::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kSlices; ++i) {
        const int slice = group * kSlices + i;
        hw::wgmma<kA, kB, kMajor>(product, a.slice(slice), slice_of<kMajor>(b[0], slice), i > 0);
      }
      hw::wgmma_commit();
      const auto* rows = scales.rows + group * kRows + first_row;
      const float row_scales[2] = {rows[fragment_row(0)], rows[fragment_row(1)]};
      hw::wgmma_wait<0>();
      hw::pin(product);
      add_scaled(totals[0], product, row_scales, scales.columns + group * 2 * kValues);
    }
    release();
  }

 private:
  template <int kValues>
  static DEVICE void add_scaled(float (&totals)[kValues], const float (&product)[kValues],
                                const float (&row_scales)[2],
                                const hw::InShared<float>* column_scales) {
#pragma unroll
    for (int pair = 0; pair < kValues / 4; ++pair) {
      using Pair = hw::Vector<float, 2>;
      const Pair both =
          *reinterpret_cast<const hw::InShared<Pair>*>(column_scales + fragment_column(pair));
#pragma unroll
      for (int i = value_idx(pair, 0); i < value_idx(pair + 1, 0); ++i) {
        const float value = kScalesRows ? product[i] * row_scales[row_of_value(i)] : product[i];
        totals[i] = fmaf(value, both.at[i % 2], totals[i]);
      }
    }
  }
};

// Scales for each column need a second accumulator and registers to spare, so a narrower tile.
template <class Config>
inline constexpr bool kScalesColumns = Config::kHalves == 1;

// Calls body(std::integral_constant) with whichever of two values `value` is.
template <auto kFirst, auto kSecond, class Body>
DEVICE void with_either(decltype(kFirst) value, Body&& body) {
  if (value == kFirst) {
    body(std::integral_constant<decltype(kFirst), kFirst>{});
  } else {
    body(std::integral_constant<decltype(kFirst), kSecond>{});
  }
}

template <class Config, Dtype kType, hw::Major kMajor, class Body>
DEVICE void with_16_bit_product(Scaling scaling, Body&& body) {
  // Grouped weights that are not int8 have been through a pass, which left them as [n, k].
  if constexpr (kScalesColumns<Config> && (Config::kWidens || kMajor == hw::Major::kDepth)) {
    constexpr bool kRows = !Config::kWidens;  // Beside int8 weights, x has no groups.
    if (scaling == Scaling::kByStep) return body(GroupScaled<kType, kType, kMajor, 1, kRows>{});
    if (scaling == Scaling::kByHalfStep) return body(GroupScaled<kType, kType, kMajor, 2, kRows>{});
  }
  body(Unscaled<kType, kMajor>{});
}

template <class Config, Dtype kA, Dtype kB, class Body>
DEVICE void with_fp8_product(Scaling scaling, Body&& body) {
  if constexpr (kScalesColumns<Config>) {
    if (scaling == Scaling::kByStep) return body(GroupScaled<kA, kB, hw::Major::kDepth, 1>{});
  }
  body(BlockScaled<kA, kB>{});
}

// Calls body(Product) with the call's Product, for any operands but two int8 ones.
template <class Config, class Body>
DEVICE void with_float_product(const Params& params, Body&& body) {
  const Problem& problem = params.problem;
  if constexpr (!Config::kWidens) {
    if (bytes_of(problem.x.dtype) == 1) {
      return with_either<Dtype::kE4m3, Dtype::kE5m2>(problem.x.dtype, [&](auto a) {
        with_either<Dtype::kE4m3, Dtype::kE5m2>(problem.w.dtype, [&](auto b) {
          with_fp8_product<Config, decltype(a)::value, decltype(b)::value>(params.scaling, body);
        });
      });
    }
  }
  const hw::Major layout = problem.transpose_w ? hw::Major::kDepth : hw::Major::kColumns;
  with_either<Dtype::kBf16, Dtype::kF16>(problem.x.dtype, [&](auto type) {
    with_either<hw::Major::kDepth, hw::Major::kColumns>(layout, [&](auto major) {
      with_16_bit_product<Config, decltype(type)::value, decltype(major)::value>(params.scaling,
                                                                                 body);
    });
  });
}

}  // namespace megamoe::matmul
