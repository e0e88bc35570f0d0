// The Python module of the CPU kernel.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "bindings/cpu_calls.h"
#include "bindings/exports.h"
#include "bindings/moe_call.h"

namespace megamoe {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

std::atomic<const cpu::InstructionSet*> chosen_set = cpu::supported_instruction_sets().front();

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto* set : cpu::supported_instruction_sets()) names.push_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  std::string choices;
  for (const auto* set : cpu::supported_instruction_sets()) {
    if (name == set->name) return chosen_set.store(set);
    choices += concat(choices.empty() ? "" : ", ", set->name);
  }
  throw std::invalid_argument(
      concat("name must be one of ", choices, " on this processor, got '", name, "'"));
}

// XLA maps large buffers afresh for each call, and faulting one in by 4 KiB can take as long as
// computing it. This is only a hint, the one that NumPy gives for its own arrays.
void prefer_huge_pages([[maybe_unused]] const Buffer& result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.data);
  const uintptr_t first = round_up(start, kHugePage);
  const uintptr_t end = (start + result.bytes()) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

template <auto kRead>
nb::list plan(Call& call) {
  nb::dict variant;
  variant["name"] = "vector";
  variant["scratch_bytes"] = cpu::scratch_bytes(kRead(call));
  return nb::list(nb::make_tuple(variant));
}

template <auto kRead>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return catching([&] {
    Call call = Call::from_xla(operands, results, attributes).front();
    const auto problem = kRead(call);
    call.scratch().require_at_least(cpu::scratch_bytes(problem));
    for (const Buffer& result : call.results()) prefer_huge_pages(result);
    const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
    cpu::run(problem, {*chosen_set, {int(pool.num_threads()), schedule}, call.scratch()});
  });
}

template <auto kRead>
void add_op(nb::module_& module, nb::dict& handlers, const char* name) {
  XLA_FFI_DEFINE_HANDLER(
      kHandler, handle<kRead>,
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
  handlers[name] = to_capsule(kHandler);
  export_planner(module, name, plan<kRead>);
}

}  // namespace

NB_MODULE(_cpu, module) {
  nb::dict handlers;
  add_op<read_moe_call>(module, handlers, "moe");
  add_op<read_cpu_matmul>(module, handlers, "matmul");
  add_op<read_cpu_ragged_dot>(module, handlers, "ragged_dot");
  add_op<read_ragged_outer>(module, handlers, "ragged_outer");
  export_handlers(module, handlers);
  module.def("instruction_sets", instruction_sets, "Those this processor runs, fastest first.");
  module.def("use_instruction_set", use_instruction_set, nb::arg("name"),
             "Makes all later calls in this process use the named instruction set.");
}

}  // namespace megamoe
