#include "bindings/call.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

namespace megamoe {
namespace {

namespace ffi = xla::ffi;

Dtype to_dtype(ffi::DataType type) {
  constexpr std::pair<ffi::DataType, Dtype> kKnown[] = {
      {ffi::PRED, Dtype::kBool}, {ffi::U8, Dtype::kU8},         {ffi::S8, Dtype::kS8},
      {ffi::S32, Dtype::kS32},   {ffi::F8E4M3FN, Dtype::kE4m3}, {ffi::F8E5M2, Dtype::kE5m2},
      {ffi::F16, Dtype::kF16},   {ffi::BF16, Dtype::kBf16},     {ffi::F32, Dtype::kF32}};
  for (auto [theirs, ours] : kKnown) {
    if (theirs == type) return ours;
  }
  throw std::invalid_argument(concat("no kernel takes arrays of ", type));
}

Buffer to_buffer(const ffi::AnyBuffer& buffer) {
  auto dimensions = buffer.dimensions();
  return {"", buffer.untyped_data(), to_dtype(buffer.element_type()),
          Shape(dimensions.begin(), dimensions.end())};
}

std::string describe(Dtype dtype, const Shape& shape) {
  std::string text = concat(name_of(dtype), "[");
  for (size_t axis = 0; axis < shape.size(); ++axis) text += concat(axis ? "," : "", shape[axis]);
  return text + "]";
}

std::vector<Buffer> share(const std::vector<Buffer>& buffers, int index, int count) {
  require(buffers.size() % count == 0, buffers.size(), " buffers do not divide by ", count);
  auto first = buffers.begin() + index * (buffers.size() / count);
  return {first, first + buffers.size() / count};
}

bool overlap(const Buffer& a, const Buffer& b) {
  const auto begin = [](const Buffer& buffer) { return reinterpret_cast<uintptr_t>(buffer.data); };
  return std::max(begin(a), begin(b)) < std::min(begin(a) + a.bytes(), begin(b) + b.bytes());
}

// Kernels write results while they still read operands.
void require_apart(const Buffer& result, size_t idx, const std::vector<Buffer>& others,
                   const char* kind) {
  for (size_t other = 0; other < others.size(); ++other) {
    require(!overlap(result, others[other]), "result ", idx, " overlaps ", kind, " ", other,
            " in memory, and no kernel works in place");
  }
}

}  // namespace

int64_t Buffer::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int Buffer::extent(size_t axis, size_t rank) const {
  require(shape.size() == rank, name, " must have ", rank, " axes, got ", shape.size());
  require(shape[axis] <= std::numeric_limits<int>::max(), "axis ", axis, " of ", name,
          " is too long: ", shape[axis]);
  return static_cast<int>(shape[axis]);
}

void Buffer::check(Dtype expected_dtype, const Shape& expected_shape) const {
  if (dtype == expected_dtype && shape == expected_shape) return;
  throw std::invalid_argument(concat(name, " must be ", describe(expected_dtype, expected_shape),
                                     ", got ", describe(dtype, shape)));
}

Call::Call(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
           const ffi::Dictionary& attributes)
    : attributes_(attributes) {
  for (size_t i = 0; i < operands.size(); ++i) {
    operands_.push_back(to_buffer(*operands.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Buffer result = to_buffer(**results.get<ffi::AnyBuffer>(i));
    require_apart(result, i, operands_, "operand");
    require_apart(result, i, results_, "result");
    results_.push_back(result);
  }
}

Call Call::part(int index, int count) const {
  Call part = *this;
  part.operands_ = share(operands_, index, count);
  part.results_ = share(results_, index, count);
  return part;
}

Buffer Call::next(const std::vector<Buffer>& buffers, size_t& taken, const char* name) {
  require(taken < buffers.size(), "the call has no buffer for ", name);
  Buffer buffer = buffers[taken++];
  buffer.name = name;
  return buffer;
}

}  // namespace megamoe
