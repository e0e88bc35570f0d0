#include "bindings/exports.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

namespace megamoe {
namespace {

namespace nb = nanobind;

using Shapes = std::map<std::string, std::pair<std::string, Shape>>;
using Values = std::map<std::string, std::variant<int64_t, double, std::string>>;

std::vector<Buffer> without_data(const Shapes& shapes) {
  static char placeholder;  // Readers take a null pointer for an absent operand.
  std::vector<Buffer> buffers;
  for (const auto& [name, array] : shapes) {
    buffers.push_back({name, &placeholder, dtype_named(array.first), array.second});
  }
  return buffers;
}

Attribute look_up(const Values& values, std::string_view name) {
  const auto found = values.find(std::string(name));
  if (found == values.end()) return {};
  if (const auto* whole = std::get_if<int64_t>(&found->second)) return *whole;
  if (const auto* real = std::get_if<double>(&found->second)) return float(*real);
  return std::get<std::string>(found->second);
}

}  // namespace

void export_handlers(nb::module_& module, const nb::dict& handlers, const nb::dict& types) {
  module.attr("ffi_version") = nb::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("handlers") = handlers;
  module.attr("types") = types;
}

void export_planner(nb::module_& module, const char* op, Planner planner) {
  module.def(concat("plan_", op).c_str(),
             [planner](const Shapes& operands, const Shapes& results, const Values& attributes) {
               Call call(without_data(operands), without_data(results),
                         [&](std::string_view name) { return look_up(attributes, name); });
               return planner(call);
             });
}

}  // namespace megamoe
