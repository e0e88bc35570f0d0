#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass_gemms.h"

namespace megamoe::cases {
namespace {

using namespace cute;
namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using Row = cutlass::layout::RowMajor;
using Column = cutlass::layout::ColumnMajor;
using Bf16 = cutlass::bfloat16_t;
using E4m3 = cutlass::float_e4m3_t;

template <class Stride>
Stride dense_stride(int lines, int depth) {
  Stride stride{};
  if constexpr (is_static<decltype(get<1>(stride))>::value) {
    get<0>(stride) = depth;
  } else {
    get<1>(stride) = lines;
  }
  get<2>(stride) = lines * depth;
  return stride;
}

template <class A, class LayoutA, class B, class LayoutB, class Cluster = Shape<_1, _1, _1>,
          class Schedule = gemm::KernelTmaWarpSpecialized>
void run(const void* a, const void* b, float* d, int m, int n, int k) {
  using Sum = std::conditional_t<std::is_integral_v<B>, int32_t, float>;
  using Tile = Shape<_128, _128, Int<128 / sizeof(B)>>;
  using Sm90 = cutlass::arch::Sm90;
  using TensorCores = cutlass::arch::OpClassTensorOp;
  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      Sm90, TensorCores, Tile, Cluster, epilogue::collective::EpilogueTileAuto, Sum, float, void,
      Row, 4, float, Row, 4, epilogue::NoSmemWarpSpecialized>::CollectiveOp;
  using Mainloop = typename gemm::collective::CollectiveBuilder<
      Sm90, TensorCores, A, LayoutA, 16 / sizeof(A), B, LayoutB, 16 / sizeof(B), Sum, Tile, Cluster,
      gemm::collective::StageCountAutoCarveout<96 << 10>, Schedule>::CollectiveOp;
  using Kernel = gemm::kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Device = gemm::device::GemmUniversalAdapter<Kernel>;

  const auto d_stride = dense_stride<typename Kernel::StrideD>(m, n);
  const typename Device::Arguments arguments{
      gemm::GemmUniversalMode::kGemm,
      {m, n, k, 1},
      {static_cast<const A*>(a), dense_stride<typename Kernel::StrideA>(m, k),
       static_cast<const B*>(b), dense_stride<typename Kernel::StrideB>(n, k)},
      {{1.f, 0.f}, nullptr, d_stride, d, d_stride}};
  require(Device().run(arguments, nullptr) == cutlass::Status::kSuccess, "CUTLASS refused");
}

}  // namespace

std::vector<CutlassGemm> cutlass_gemms() {
  constexpr Dtype kBf16 = Dtype::kBf16, kE4m3 = Dtype::kE4m3, kS8 = Dtype::kS8;
  return {
      {"bf16 K-major, multicast", kBf16, kBf16, false, false,
       run<Bf16, Row, Bf16, Column, Shape<_2, _1, _1>, gemm::KernelTmaWarpSpecializedCooperative>},
      {"bf16 MN-major", kBf16, kBf16, true, true, run<Bf16, Column, Bf16, Row>},
      {"e4m3 K-major", kE4m3, kE4m3, false, false, run<E4m3, Row, E4m3, Column>},
      {"int8 K-major", kS8, kS8, false, false, run<int8_t, Row, int8_t, Column>},
      // CUTLASS takes A from registers where it has 8 bits and is MN-major, or where the types
      // differ.
      {"e4m3, A in registers", kE4m3, kE4m3, true, false, run<E4m3, Column, E4m3, Column>},
      {"int8 by bf16, A in registers", kS8, kBf16, false, false, run<int8_t, Row, Bf16, Column>},
  };
}

}  // namespace megamoe::cases
