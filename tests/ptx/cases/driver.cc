// The mock driver refuses each tensor map that differs from a sound one by a rule of cuda.h.
#include "cases.h"
#include "executor/tensor_map.h"

namespace megamoe::cases {
namespace {

// Four matrices of 64 rows of 256 bytes.
struct Request {
  int map_offset = 0, data_offset = 0;
  cuuint64_t extents[3] = {256, 64, 4}, strides[2] = {256, 64 * 256};
  cuuint32_t box[3] = {128, 64, 1};
};

// Empty if it is taken.
std::string refusal_of(const Request& request) {
  uint8_t* place = Array(kU8, 2 * sizeof(CUtensorMap)).data + request.map_offset;
  const cuuint32_t steps[] = {1, 1, 1};
  try {
    executor::encode_tiled(reinterpret_cast<CUtensorMap*>(place), CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
                           Array(kU8, 1 << 16).data + request.data_offset, request.extents,
                           request.strides, request.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                           CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return "";
  } catch (const executor::Fault& fault) {
    return fault.what();
  }
}

void expect_refusal(const char* label, const Request& request, const char* rule) {
  run_case(concat("driver refuses ", label), kExact, [&](Comparison& comparison) {
    const std::string sound = refusal_of({}), faulty = refusal_of(request);
    require(sound.empty(), "a sound map is refused: ", sound);
    comparison.add(Array(kF32, 1, [&](size_t) { return faulty.find(rule) != faulty.npos; }), {1});
  });
}

}  // namespace

void driver_cases() {
  expect_refusal("a map aligned to 32 bytes", {.map_offset = 32}, "64-byte aligned CUtensorMap");
  expect_refusal("data aligned to 8 bytes", {.data_offset = 8}, "16-byte aligned address");
  expect_refusal("rows that overlap", {.strides = {128, 64 * 128}}, "the whole axis below");
  expect_refusal("matrices that slide", {.strides = {256, 256}}, "the whole axis below");
  expect_refusal("padding of part of a row", {.strides = {256, 64 * 256 + 16}},
                 "the whole axis below");
  expect_refusal("rows padded by 8 bytes", {.strides = {264, 64 * 264}}, "multiples of 16");
  expect_refusal("an empty axis", {.extents = {256, 64, 0}}, "extents from 1");
  expect_refusal("a box of 257 rows", {.box = {128, 257, 1}}, "boxes from 1 to 256");
  expect_refusal("a box beyond its swizzle", {.box = {256, 64, 1}}, "within the swizzle's span");
}

}  // namespace megamoe::cases
