// A weight gradient's strips on AMX's matrix unit, 16 channels of lhs in each pass.
#pragma once

#include "cpu/isa/amx_passes.h"
#include "cpu/vector/outer.h"

namespace megamoe::cpu {
namespace {

class AmxStrip {
 public:
  static constexpr int kStepMultiple = amx::kDepth / 2, kMostChannels = amx::kRows;

  // The matrix unit wants a channel's steps side by side.
  AmxStrip(const Packs* packs, int steps) : steps_(steps) {
    Prefetcher idle;
    for (int first = 0; first < steps; first += kPanelColumns) {
      pack_columns<uint32_t>(reinterpret_cast<const uint8_t*>(packs + first), sizeof(Packs),
                             sizeof(Packs), channels_[first / kPanelColumns], idle);
    }
  }

  static int channels_of(int) { return amx::kRows; }

  void multiply(int first_channel, int, const Packs* rhs, StripSums* sums) const {
    // The registers: each vector of sums has one, and weights alternate between two.
    constexpr int kSums = 0, kInputs = 4, kWeights = 6;
    repeat<kPanelVectors>([](auto vector) MEGAMOE_INLINE_LAMBDA { amx::zero<kSums + vector>(); });
    for (int step = 0; step < steps_; step += kStepMultiple) {
      const Packs& channel = channels_[step / kPanelColumns][first_channel];
      amx::load<kInputs>(channel + step % kPanelColumns / kLanes, sizeof(Packs));
      repeat<kPanelVectors>([&](auto vector) MEGAMOE_INLINE_LAMBDA {
        amx::load<kWeights + vector % 2>(rhs[step] + vector, sizeof(Packs));
        amx::multiply_add<kSums + vector, kInputs, kWeights + vector % 2>();
      });
    }
    repeat<kPanelVectors>([&](auto vector) MEGAMOE_INLINE_LAMBDA {
      amx::store<kSums + vector>(sums[0] + vector, sizeof(StripSums));
    });
  }

 private:
  const int steps_;
  Packs channels_[kOuterDepth / 2 / kPanelColumns][kPanelColumns];
};

}  // namespace
}  // namespace megamoe::cpu
