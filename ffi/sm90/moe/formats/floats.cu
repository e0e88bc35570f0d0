// bf16 or f16 weights in either layout, by rows of the same dtype.
#include "sm90/moe/kernel.h"
#include "sm90/moe/tiling.h"
#include "sm90/products/unscaled.h"

namespace megamoe::moe {
namespace floats {

inline constexpr RowForm kForm = {.scaled = false, .permuted = false};

template <const TileShape& kShape>
struct Format : Tiling<kShape, kForm, 16> {
  using ScaleSource = NoScales;

  static bool takes(const MoeFormat& format) {
    return is_16_bit(format.rows) && format.weights == format.rows;
  }

  static DEVICE ScaleSource scales_of(const TileOperands<Format>&) { return {}; }

  template <class Body>
  static DEVICE void with_product(const Params& params, const Tile&, Body&& body) {
    const MoeFormat& format = params.problem.format;
    const hw::Major layout = format.depth_first ? hw::Major::kColumns : hw::Major::kDepth;
    with_16_bit(format.rows, [&](auto type) {
      with_either<hw::Major::kDepth, hw::Major::kColumns>(layout, [&](auto major) {
        body(Unscaled<decltype(type)::value, decltype(major)::value>{});
      });
    });
  }
};

inline constexpr TileShape kSmall = {.name = "small", .rows = 64, .columns = 256, .stages = 5};
inline constexpr TileShape kLarge = {.name = "large", .rows = 128, .columns = 256, .stages = 4};
inline constexpr TileShape kNarrow = {.name = "narrow", .rows = 64, .columns = 128, .stages = 8};
inline constexpr TileShape kLargeStaggered = kLarge.staggered("large_staggered");
inline constexpr TileShape kLargeMulticast = kLarge.in_clusters("large_multicast");

}  // namespace floats

std::span<const Variant> float_variants() {
  using namespace floats;
  return variants_of<Format<kSmall>, Format<kLarge>, Format<kNarrow>, Format<kLargeStaggered>,
                     Format<kLargeMulticast>>();
}

}  // namespace megamoe::moe
