// TMA and cp.async. A destination is poisoned at issue and filled at a seeded later moment, so a
// missing wait or an early refill gives a wrong answer.
#include <cstring>

#include "interpret/machine.h"

namespace megamoe::hw {
namespace {

// The part of one row of a box that lies inside the array.
std::span<const uint8_t> box_row(const TensorMap& map, BoxOrigin origin, uint32_t row) {
  const uint64_t in_matrix = uint64_t(int64_t{origin.row} + row), byte = origin.byte;
  if (uint64_t(origin.matrix) >= map.matrices || in_matrix >= map.rows || byte >= map.row_bytes) {
    return {};
  }
  const auto* matrix = static_cast<const uint8_t*>(map.data) + origin.matrix * map.matrix_stride();
  return {matrix + in_matrix * map.row_bytes + byte,
          std::min<size_t>(map.box_bytes, map.row_bytes - byte)};
}

void fill_box(uint8_t* shared, uint32_t offset, const TensorMap& map, BoxOrigin origin) {
  for (uint32_t row = 0; row < map.box_rows; ++row) {
    const auto source = box_row(map, origin, row);
    for (size_t byte = 0; byte < map.box_bytes; byte += kPiece) {
      const uint32_t address = offset + row * map.box_bytes + byte;
      uint8_t* piece = shared + (map.swizzled() ? swizzle_128(address) : address);
      if (byte < source.size()) {
        std::memcpy(piece, &source[byte], kPiece);
      } else {
        std::memset(piece, 0, kPiece);
      }
    }
  }
}

void load_box(Block& target, void* shared, const TensorMap& map, BoxOrigin origin,
              Barrier& barrier) {
  const Thread& thread = current();
  const uint32_t bytes = map.box_rows * map.box_bytes;
  const uint32_t offset = thread.block().offset_of(shared, bytes, map.swizzled() ? 1024 : 128);
  target.check_fenced(thread.observer, offset, bytes, "TMA");
  Mbarrier& filled = use_mbarrier(target, barrier);
  check_init_fenced(filled, "TMA");
  if (bytes == 0) fail("uses a tensor map that was never made");
  if (origin.byte < 0 || origin.byte % kPiece) fail("a box starts at byte ", origin.byte);
  for (uint32_t row = 0; row < map.box_rows; ++row) {
    const auto source = box_row(map, origin, row);
    if (!source.empty()) access_global(source.data(), source.size(), kPiece, GlobalUse::kTmaRead);
  }
  std::memset(target.shared.get() + offset, kPoison, bytes);
  ++target.tma_in_flight;
  note_progress();
  later([=, &target, &filled] {
    fill_box(target.shared.get(), offset, map, origin);
    --target.tma_in_flight;
    filled.phases_with_tma = filled.phase + 1;
    update(filled, 0, -int64_t{bytes});
  });
}

}  // namespace

void start_copy(void* shared, const void* global, size_t bytes) {
  access_shared(shared, bytes, bytes, /*writes=*/true);
  access_global(global, bytes, bytes, GlobalUse::kRead);
  std::memset(shared, kPoison, bytes);
  current().copies.push_back([=] { std::memcpy(shared, global, bytes); });
  current().must_wait_for_copies = true;
}

void copy_staged(Bytes16* shared, const void* global, bool exists) {
  if (exists) access_global(global, kPiece, kPiece, GlobalUse::kRead);
  access_staged(shared, /*writes=*/true);
  std::memset(shared, kPoison, kPiece);
  const Bytes16 value = exists ? *static_cast<const Bytes16*>(global) : Bytes16{};
  current().staged_copies.emplace_back(shared, value);
  current().must_wait_for_copies = true;
}

void tma_load(void* shared, const TensorMap& map, BoxOrigin origin, Barrier& barrier) {
  load_box(current().block(), shared, map, origin, barrier);
}

void tma_multicast(void* shared, const TensorMap& map, BoxOrigin origin, Barrier& barrier,
                   uint16_t mask) {
  for (int idx = 0; mask >> idx; ++idx) {
    if (mask >> idx & 1) load_box(current().block().in_cluster(idx), shared, map, origin, barrier);
  }
}

// Unlike an ordinary arrival, it passes on nothing that the thread has acquired.
void arrive_after_copies(Barrier& barrier) {
  Thread& thread = current();
  Mbarrier& filled = use_mbarrier(thread.block(), barrier);
  begin_arrival(filled);
  thread.must_wait_for_copies = true;
  ++thread.arrivals_after_copies;
  later([copies = std::exchange(thread.copies, {}), &thread, &filled] {
    for (const auto& copy : copies) copy();
    update(filled, 1, 0);
    if (--thread.arrivals_after_copies == 0) wake(thread.waiting_for_copies);
  });
}

void wait_for_copies() {
  Thread& thread = current();
  while (thread.arrivals_after_copies > 0) suspend(thread.waiting_for_copies, "its copies");
  for (const auto& copy : std::exchange(thread.copies, {})) copy();
  for (const auto& [to, value] : std::exchange(thread.staged_copies, {})) store_staged(to, value);
  thread.must_wait_for_copies = false;
}

// The limits are those that cuda.h states for cuTensorMapEncodeTiled.
TensorMap make_tensor_map(const TensorMapSpec& spec) {
  require(uintptr_t(spec.data) % 16 == 0, "a tensor map's base must be a multiple of 16");
  for (uint64_t extent : {spec.row_bytes, spec.rows, spec.matrices}) {
    require(1 <= extent && extent <= uint64_t{1} << 32, "a tensor map has an extent of ", extent);
  }
  for (uint64_t stride : {spec.row_bytes, spec.matrix_stride()}) {
    require(stride % 16 == 0 && stride < uint64_t{1} << 40, "a tensor map has a stride of ",
            stride);
  }
  require(1 <= spec.box_rows && spec.box_rows <= 256, "a box cannot have ", spec.box_rows, " rows");
  require(kPiece <= spec.box_bytes && spec.box_bytes <= 256 && spec.box_bytes % kPiece == 0,
          "a box cannot be ", spec.box_bytes, " bytes wide");
  return spec;
}

}  // namespace megamoe::hw
