// The operands, results and attributes of one call, by name and with checked access.
//
// A handler makes a Call from XLA's buffers. A planner makes one from shapes alone, so that a call
// is refused, and its scratch is sized, by the code that will later read it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/dtype.h"
#include "common/scratch.h"
#include "xla/ffi/api/ffi.h"

namespace megamoe {

using Shape = std::vector<int64_t>;

struct Buffer {
  std::string name;
  void* data;
  Dtype dtype;
  Shape shape;

  int64_t size() const;
  int64_t bytes() const { return (size() * bits_of(dtype) + 7) / 8; }

  // The extent of `axis`, once the buffer is known to have `rank` axes.
  int extent(size_t axis, size_t rank) const;

  template <class T>
  T* as(Dtype expected_dtype, const Shape& expected_shape) const {
    check(expected_dtype, expected_shape);
    return static_cast<T*>(data);
  }

 private:
  void check(Dtype expected_dtype, const Shape& expected_shape) const;
};

// Python sends whole numbers as int64 and others as float32.
using Attribute = std::variant<std::monostate, int64_t, float, std::string_view>;

class Call {
 public:
  using Attributes = std::function<Attribute(std::string_view name)>;

  Call(std::vector<Buffer> operands, std::vector<Buffer> results, Attributes attributes);

  // The attributes "operands" and "results" name the buffers, in their order. A call for several
  // virtual ranks has each rank's buffers in turn, and gives a Call for each.
  static std::vector<Call> from_xla(const xla::ffi::RemainingArgs& operands,
                                    const xla::ffi::RemainingRets& results,
                                    const xla::ffi::Dictionary& attributes);

  // Null for one that the call does not have.
  const Buffer* find_operand(std::string_view name);
  const Buffer& operand(std::string_view name);
  const Buffer& result(std::string_view name) const;
  Scratch scratch() const;

  template <class T>
  const T* optional_operand(std::string_view name, Dtype dtype, const Shape& shape) {
    const Buffer* buffer = find_operand(name);
    return buffer ? buffer->as<const T>(dtype, shape) : nullptr;
  }

  // So that a misspelt optional operand is not taken for an absent one.
  void require_all_operands_read() const;

  const std::vector<Buffer>& operands() const { return operands_; }
  const std::vector<Buffer>& results() const { return results_; }

  template <class T>
  T attribute(std::string_view name) const {
    const Attribute value = attributes_(name);
    require(std::holds_alternative<T>(value), "attribute '", name,
            "' is missing or has the wrong type");
    return std::get<T>(value);
  }

  Dtype dtype_attribute(std::string_view name) const {
    return dtype_named(attribute<std::string_view>(name));
  }

  int integer_attribute(std::string_view name, int least, int most) const;

 private:
  std::vector<Buffer> operands_, results_;
  std::vector<bool> was_read_;
  Attributes attributes_;
};

// Runs `body`, and reports its exception as XLA's error.
template <class Body>
xla::ffi::Error catching(Body&& body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return xla::ffi::Error::InvalidArgument(concat("jax_megamoe: ", error.what()));
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(concat("jax_megamoe: ", error.what()));
  }
}

}  // namespace megamoe
