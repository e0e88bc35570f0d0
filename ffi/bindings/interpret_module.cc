// jax_megamoe._interpret: the Hopper ops, run thread by thread on the CPU.
#include <cstring>
#include <mutex>

#include "bindings/exports.h"
#include "bindings/rendezvous.h"
#include "bindings/sm90_ops.h"

namespace megamoe {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

std::mutex settings_mutex;
interpret::Settings settings;

void configure(uint32_t seed, int num_sms, int slow_rank) {
  require(1 <= num_sms && num_sms <= 144, "num_sms must be from 1 to 144, got ", num_sms);
  std::lock_guard lock(settings_mutex);
  settings = {seed, num_sms, slow_rank};
}

// XLA makes one for each instruction of an executable, and shares it between devices.
struct CallSite {
  static inline ffi::TypeId id = {};
};
constexpr ffi::TypeInfo kCallSiteInfo = ffi::MakeTypeInfo<CallSite>();

ffi::ErrorOr<std::unique_ptr<CallSite>> make_call_site(ffi::Dictionary) {
  return std::make_unique<CallSite>();
}
XLA_FFI_DEFINE_HANDLER(kMakeCallSite, make_call_site, ffi::Ffi::BindInstantiate().Attrs());

// Results and scratch start as NaN, so that reading what nothing wrote shows.
hw::Stream make_stream(const Call& call) {
  hw::Stream stream = {(void(std::lock_guard(settings_mutex)), settings)};
  for (const Buffer& operand : call.operands()) {
    stream.regions.emplace_back(operand.name, operand.data, operand.bytes(),
                                interpret::Region::kReadOnly);
  }
  for (const Buffer& result : call.results()) {
    stream.regions.emplace_back(result.name, result.data, result.bytes(),
                                interpret::Region::kWritable);
    std::fill_n(static_cast<uint8_t*>(result.data), result.bytes(), interpret::kPoison);
  }
  return stream;
}

template <Op op>
struct Handler {
  static ffi::Future run(CallSite* site, ffi::RunId run, int32_t device,
                         ffi::RemainingArgs operands, ffi::RemainingRets results,
                         ffi::Dictionary attributes) {
    ffi::Promise done;
    ffi::Future future(done);
    const ffi::Error outcome = catching([&] {
      std::vector<Call> calls = Call::from_xla(operands, results, attributes);
      const int count = calls.size();
      std::vector<Arrival> arrivals;
      for (int nth = 0; nth < count; ++nth) {
        Call& call = calls[nth];
        WorkspaceUse use = use_workspace(call, device, nth);
        arrivals.push_back({{site, run.run_id}, use, make_stream(call), done});
        arrivals.back().stream.settings.num_sms -= use.spare_sms();
        op(arrivals.back().stream, call, use.rank.get());
      }
      if (count == 1 && arrivals[0].use.rank) return run_when_all_arrive(std::move(arrivals[0]));
      run_together(arrivals);
      done.SetAvailable();
    });
    if (outcome.failure()) done.SetError(outcome);
    return future;
  }

  static nb::dict get() {
    XLA_FFI_DEFINE_HANDLER(kHandler, run,
                           ffi::Ffi::Bind()
                               .Ctx<ffi::State<CallSite>>()
                               .Ctx<ffi::RunId>()
                               .Ctx<ffi::DeviceOrdinal>()
                               .RemainingArgs()
                               .RemainingRets()
                               .Attrs());
    nb::dict stages;
    stages["instantiate"] = to_capsule(kMakeCallSite);
    stages["execute"] = to_capsule(kHandler);
    return stages;
  }
};

}  // namespace

NB_MODULE(_interpret, module) {
  nb::dict call_site, types;
  call_site["type_id"] = nb::capsule(&CallSite::id);
  call_site["type_info"] = nb::capsule(&kCallSiteInfo);
  types["call_site"] = call_site;
  export_handlers(module, sm90_handlers<Handler>(), types);
  export_sm90(module);
  module.def("configure", configure);
}

}  // namespace megamoe
