// What the cases give the kernels: random codes, scales and weights, and workspaces.
#pragma once

#include "arrays.h"
#include "common/weights.h"
#include "gpu/peers.h"

namespace megamoe::cases {

void seed_inputs(uint64_t seed);
double normal();
double uniform(double low, double high);

// Over the type's range. Floats of 16 bits or more are standard normal.
Array random_codes(Dtype dtype, size_t size);
double typical_code(Dtype dtype);
Array random_scales(size_t size, double typical, Dtype dtype = kF32);

// How weights are held. With no `group` they are floats. e4m3 scales come with outer ones.
struct Storage {
  Dtype codes, scales = kF32;
  int block_columns = 1, group = 0;
  bool depth_first = false, has_zero_points = false;

  std::string name() const;
};
inline constexpr Storage kBlockFp8 = {kE4m3, kF32, 128, 128}, kMxfp4 = {kE2m1, kE8m0, 1, 32};
inline constexpr Storage kNvfp4 = {kE2m1, kE4m3, 1, kNvfp4Group};

constexpr Storage with_zero_points(Dtype codes, Dtype scales, int group) {
  return {.codes = codes, .scales = scales, .group = group, .has_zero_points = true};
}

struct RandomWeights {
  Weights weights;
  Doubles values;  // [matrices, columns, depth], with a variance of about 1 / depth

  RandomWeights(Storage storage, Dtype rows, int matrices, int columns, int depth);
};

// Rank r is on device r.
std::vector<PeerRank> make_workspace(int num_ranks, int64_t bytes, std::vector<int> capacity);

}  // namespace megamoe::cases
