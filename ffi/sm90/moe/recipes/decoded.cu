// Quantised weights by bf16 or f16 rows. A type of codes needs a Decoder, and its place in the list
// at the end.
#include "sm90/products/decoded.h"

#include "sm90/moe/kernel.h"

namespace megamoe::moe {
namespace decoded {

template <const TileShape& kShape, Dtype kRowDtype, Dtype... kCodes>
struct Recipe : RecipeBase<kShape, RowForm{kRowDtype, true}, kCodes...> {
  using ScaleSource = DecodedScaleSource<typename Recipe::Tiling>;

  static void require_scales(const MoeProblem& problem) {
    require(problem.all_weights(has_decoder), "it takes e2m1 weights only as MXFP4 or NVFP4");
    require(problem.all_weights(has_room_for_zero_points),
            "beside zero points in groups of 32, it needs 16-bit scales");
  }

  static DEVICE ScaleSource scales_of(const TileOperands<Recipe>& operands) {
    return {operands.halves, operands.halves};
  }

  template <class Body>
  static DEVICE void with_product(const Params& params, const Weights& weights, Body&& body) {
    with_either<kCodes...>(params.problem.arithmetic.weights, [&](auto codes) {
      with_decoded<decltype(codes)::value, kRowDtype>(weights, body);
    });
  }
};

// Types of codes that share their kernels. They may have four products between them, and no more
// would fit: ptxas keeps 16 registers for each through the loop over tiles. Beside the totals of
// the large tile there is room for three.
template <Dtype... kCodes>
struct Codes {
  template <const TileShape&... kShapes>
  static void add(Variants& variants) {
    add_variants<Recipe<kShapes, Dtype::kBf16, kCodes...>...,
                 Recipe<kShapes, Dtype::kF16, kCodes...>...>(variants);
  }
};

inline constexpr TileShape kSmall4Bit = {.name = "small", .rows = 32, .columns = 256, .stages = 7};
inline constexpr TileShape kMedium4Bit = {
    .name = "medium", .rows = 64, .columns = 256, .stages = 5};
inline constexpr TileShape kLargeInt4 = {.name = "large", .rows = 96, .columns = 256, .stages = 4};
inline constexpr TileShape kLargeE2m1 = kLargeInt4;
inline constexpr TileShape kSmall8Bit = {.name = "small", .rows = 32, .columns = 256, .stages = 4};
inline constexpr TileShape kLarge8Bit = {.name = "large", .rows = 96, .columns = 256, .stages = 3};

}  // namespace decoded

void add_decoded_variants(Variants& variants) {
  using namespace decoded;
  Codes<Dtype::kS4, Dtype::kE2m1>::add<kSmall4Bit, kMedium4Bit>(variants);
  Codes<Dtype::kS4>::add<kLargeInt4>(variants);
  Codes<Dtype::kE2m1>::add<kLargeE2m1>(variants);
  Codes<Dtype::kS8, Dtype::kE4m3>::add<kSmall8Bit, kLarge8Bit>(variants);
}

}  // namespace megamoe::moe
