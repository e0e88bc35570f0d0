#include "inputs.h"

#include <cmath>
#include <random>

#include "sm90/cuda/host.h"

namespace megamoe::cases {
namespace {

std::mt19937_64 generator;
std::normal_distribution<> standard_normal;

}  // namespace

void seed_inputs(uint64_t seed) {
  generator.seed(seed);
  standard_normal.reset();
}

double normal() { return standard_normal(generator); }

double uniform(double low, double high) {
  return std::uniform_real_distribution<>(low, high)(generator);
}

double typical_code(Dtype dtype) { return is_wide_float(dtype) ? 1 : bits_of(dtype) == 4 ? 4 : 74; }

Array random_codes(Dtype dtype, size_t size) {
  return Array(dtype, size, [&](size_t) {
    if (is_wide_float(dtype) || is_fp8(dtype)) return normal() * typical_code(dtype);
    return decode(dtype, generator() % (1 << bits_of(dtype)));
  });
}

Array random_scales(size_t size, double typical, Dtype dtype) {
  return Array(dtype, size, [&](size_t) { return typical * std::exp2(uniform(-2, 1)); });
}

std::string Storage::name() const {
  if (!group) return short_name(codes) + (depth_first ? "[in,out]" : "");
  return concat(short_name(codes), "(", short_name(scales), " ", block_columns, "x", group,
                has_zero_points ? " zp)" : ")");
}

RandomWeights::RandomWeights(Storage storage, Dtype rows, int matrices, int columns, int depth) {
  const size_t size = size_t(matrices) * columns * depth;
  const double typical = 1 / std::sqrt(depth) / typical_code(storage.codes);
  weights = {.dtype = storage.codes,
             .columns = columns,
             .depth = depth,
             .depth_first = storage.depth_first};
  Array codes, scales, zero_points, outer_scales;
  if (storage.group) {
    weights.scale_dtype = storage.scales;
    weights.block_columns = storage.block_columns;
    weights.group = storage.group;
    codes = random_codes(storage.codes, size);
    if (storage.scales == kE4m3) outer_scales = random_scales(matrices, typical);
    scales = random_scales(matrices * weights.column_blocks() * weights.groups(),
                           outer_scales.data ? 1 : typical, storage.scales);
    if (storage.has_zero_points) zero_points = random_codes(storage.codes, scales.size);
  } else {
    codes = Array(storage.codes, size, [&](size_t) { return normal() * typical; });
  }
  weights.codes = codes.data;
  weights.scales = scales.data;
  weights.zero_points = zero_points.data;
  weights.outer_scales = outer_scales.floats();

  const Doubles scale_values = scales.values();
  values.reserve(size);
  for (int matrix = 0; matrix < matrices; ++matrix) {
    for (int column = 0; column < columns; ++column) {
      for (int k = 0; k < depth; ++k) {
        double value =
            codes[storage.depth_first ? (matrix * depth + k) * columns + column : values.size()];
        if (storage.group) {
          const int block = matrix * weights.column_blocks() + column / storage.block_columns;
          const int idx = block * weights.groups() + k / storage.group;
          value = (value - zero_points.or_else(idx, 0)) * scale_values[idx];
          // For 16-bit rows, a weight is scaled in float32 and then rounded to their type.
          if (is_16_bit(rows)) value = rounded(rows, float(value));
          value *= outer_scales.or_else(matrix, 1);
        }
        values.push_back(value);
      }
    }
  }
}

std::vector<PeerRank> make_workspace(int num_ranks, int64_t bytes, std::vector<int> capacity) {
  Peers peers = {.size = num_ranks, .timeout_ns = 60'000'000'000};
  for (int rank = 0; rank < num_ranks; ++rank) {
    // The mock's cudaFree keeps the memory.
    peers.workspaces[rank] = static_cast<uint8_t*>(hw::allocate(rank, bytes).get());
  }
  std::vector<PeerRank> ranks;
  for (int rank = 0; rank < num_ranks; ++rank) {
    peers.rank = rank;
    peers.status = static_cast<uint32_t*>(hw::allocate_status(rank).get());
    peers.axis_index = device_int(rank);
    ranks.push_back({.peers = peers, .bytes = bytes});
    std::copy(capacity.begin(), capacity.end(), ranks.back().capacity);
  }
  return ranks;
}

}  // namespace megamoe::cases
