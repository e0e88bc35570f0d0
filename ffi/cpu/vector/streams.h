// One or two int8 rows times weights that lie column by column, read in the order of memory.
//
// Integers have the same sum in any order. So the codes are multiplied where they lie, and only
// the sums of four columns are transposed. Each span's sum is then scaled and added as in
// multiply.h, which gives the same bits.
#pragma once

#include <algorithm>

#include "cpu/tiles.h"
#include "cpu/vector/grids.h"

namespace megamoe::cpu {
namespace {

// An area's columns are cut into four streams, and one column of each is taken at a time. Four
// neighbouring columns would halve the speed, since no hardware prefetcher follows such reads.
template <class T>
using OfStreams = Vector<T, kColumnStreams>;
static_assert(sizeof(OfStreams<float>) == kPieceBytes);

constexpr int kMostStreamDepth = 8192;
constexpr int kLeadBytes = 2048;  // How far ahead of its reads a stream is requested.

// The codes or the scales of one column of each stream.
struct Columns {
  uintptr_t first;
  int64_t apart;

  Columns(const Window& window, int column)
      : first(reinterpret_cast<uintptr_t>(window.start) + column * window.stride),
        apart(window.runs / kColumnStreams * window.stride) {}

  MEGAMOE_INLINE const uint8_t* at(int stream, size_t offset) const {
    return reinterpret_cast<const uint8_t*>(first + stream * apart + offset);
  }

  MEGAMOE_INLINE void request(size_t offset) const {
#ifdef __x86_64__
    // AMD's caches evict such lines first, which spares the code and data between calls. Intel's
    // would keep them out of L2.
    if (__builtin_cpu_is("amd")) return request<kReadOnce>(offset);
#endif
    request<kIntoL2>(offset);
  }

  template <int kLevel>
  MEGAMOE_INLINE void request(size_t offset) const {
    MEGAMOE_UNROLL for (int stream = 0; stream < kColumnStreams; ++stream) {
      __builtin_prefetch(at(stream, offset), kForReading, kLevel);
    }
  }
};

// The scales of one column of each stream, side by side in f32.
class StreamScales {
 public:
  // `count` for each column, of an array that ends at `limit`.
  template <Dtype kDtype>
  MEGAMOE_INLINE void read(const Columns& columns, int count, const uint8_t* limit,
                           const Columns& ahead) {
    constexpr int kBytes = bytes_of(kDtype);
    for (int done = 0; done < count; done += kLanes) {
      ahead.request(done * kBytes);
      Bytes scales[kColumnStreams];
      MEGAMOE_UNROLL for (int stream = 0; stream < kColumnStreams; ++stream) {
        const uint8_t* start = columns.at(stream, done * kBytes);
        scales[stream] =
            Bytes(limit - start >= kLanes * kBytes ? load_as_floats(start, kDtype, 0)
                                                   : last_scales(start, kDtype, limit));
      }
      Bytes even[2], odd[2], groups[4];
      interleave<uint32_t>(scales[0], scales[2], even);
      interleave<uint32_t>(scales[1], scales[3], odd);
      interleave<uint32_t>(even[0], odd[0], groups);
      interleave<uint32_t>(even[1], odd[1], groups + 2);
      MEGAMOE_UNROLL for (int i = 0; i < 4; ++i) store(groups_ + done + i * kPieces, groups[i]);
    }
  }

  MEGAMOE_INLINE const OfStreams<float>* of_group(size_t idx) const { return groups_ + idx; }

 private:
  static MEGAMOE_OUTLINE Floats last_scales(const uint8_t* start, Dtype dtype, const uint8_t* end) {
    float values[kLanes];
    load_floats(start, dtype, 0, (end - start) / bytes_of(dtype), values);
    return load<Floats>(values);
  }

  alignas(Floats) OfStreams<float> groups_[kMostStreamDepth / kMinGroup];
};

// Piece p of the result holds the sum of each vector's piece p.
MEGAMOE_INLINE Ints sums_of_pieces(const Ints (&lanes)[kColumnStreams]) {
  const auto join = []<class Part>(Part, Ints a, Ints b) MEGAMOE_INLINE_LAMBDA {
    return Ints(zip<Part, 0>(Bytes(a), Bytes(b))) + Ints(zip<Part, 1>(Bytes(a), Bytes(b)));
  };
  return join(uint64_t{}, join(uint32_t{}, lanes[0], lanes[1]),
              join(uint32_t{}, lanes[2], lanes[3]));
}

// A row in the order of a column's decoded vectors.
template <class Isa, class Decoder, int kSpan>
class StreamRow {
  static constexpr int kSteps = Decoder::kSteps, kVectorDepth = kSteps * kVectorBytes;
  // A turn takes one vector of each stream, or as many as make a span.
  static constexpr int kTurnDepth = std::max(kSpan, kVectorDepth), kSpans = kTurnDepth / kSpan;
  using SpanSums = Vector<int32_t, kSpans * kColumnStreams>;
  using SpanFloats = Vector<float, kSpans * kColumnStreams>;

 public:
  void read(const Rows& rows, int row, const Area& area) {
    for (int depth = 0; depth < area.depth; depth += kScaleBlock) {
      const auto& block = rows.at<int8_t>((area.first_depth + depth) / kScaleBlock, row);
      scales_[depth / kScaleBlock] = block.scale;
      for (int span = 0; span < kScaleBlock / kSpan; ++span) {
        const int32_t start = Decoder::kOffset ? block.starts[first_of_span(kSpan) + span] : 0;
        starts_[depth / kSpan + span] = OfStreams<int32_t>{} + start;
      }
      for (int i = 0; i < kScaleBlock; i += kVectorDepth) {
        Bytes* steps = operands_ + (depth + i) / kVectorBytes;
        const Bytes first = load<Bytes>(block.operands + i);
        if constexpr (kSteps == 1) {
          steps[0] = first;
        } else {
          const Bytes second = load<Bytes>(block.operands + i + kVectorBytes);
          steps[0] = shuffle<uint32_t, every_other<uint32_t, 0>>(first, second);
          steps[1] = shuffle<uint32_t, every_other<uint32_t, 1>>(first, second);
        }
      }
    }
  }

  MEGAMOE_INLINE OfStreams<float> add_to(OfStreams<float> totals, const Columns& codes,
                                         const Columns& ahead, size_t depth,
                                         const StreamScales& scales, int group_shift) const {
    for (size_t done = 0; done < depth; done += kTurnDepth) {
      for (int i = 0; i < kTurnDepth / kSteps; i += kCacheLine) ahead.request(done / kSteps + i);
      // A short span is a group, which spares a shift.
      const size_t span = done / kSpan, group = kSpan < kScaleBlock ? span : done >> group_shift;
      const SpanSums sums = multiply(codes, done) + load<SpanSums>(starts_ + span);
      const auto factors = load<SpanFloats>(scales.of_group(group)) * scales_[done / kScaleBlock];
      OfStreams<float> terms[kSpans];
      store(terms, __builtin_convertvector(sums, SpanFloats) * factors);
      MEGAMOE_UNROLL for (const auto& term : terms) totals += term;
    }
    return totals;
  }

 private:
  MEGAMOE_INLINE SpanSums multiply(const Columns& codes, size_t depth) const {
    if constexpr (requires { Isa::kPartDepth; }) {
      static_assert(kTurnDepth / kLanes <= Isa::kPartDepth, "a lane would need `end_part`");
    }
    const Bytes* operands = operands_ + depth / kVectorBytes;
    Ints lanes[kColumnStreams];
    MEGAMOE_UNROLL for (int stream = 0; stream < kColumnStreams; ++stream) {
      typename Isa::Sums sums = {};
      MEGAMOE_UNROLL for (int i = 0; i < kTurnDepth / kVectorDepth; ++i) {
        const Decoder decoder{load<Bits>(codes.at(stream, depth / kSteps + i * kVectorBytes))};
        MEGAMOE_UNROLL for (int step = 0; step < kSteps; ++step) {
          sums = Isa::multiply_add(sums, decoder[step], Bits(operands[i * kSteps + step]));
        }
      }
      lanes[stream] = to_ints(sums);
    }
    if constexpr (kSpans == kPieces) return sums_of_pieces(lanes);
    OfStreams<int32_t> pieces[kPieces], spans[kSpans] = {};
    store(pieces, sums_of_pieces(lanes));
    MEGAMOE_UNROLL for (int i = 0; i < kPieces; ++i) spans[i * kSpans / kPieces] += pieces[i];
    return load<SpanSums>(spans);
  }

  Bytes operands_[kMostStreamDepth / kVectorBytes];
  OfStreams<int32_t> starts_[kMostStreamDepth / kSpan];
  float scales_[kMostStreamDepth / kScaleBlock];
};

template <class Isa, class Decoder, int kSpan>
void stream_part(const ChosenRows& rows, const Submatrix& weights, const Submatrix& next,
                 Totals totals) {
  using ScaleDtypes = Dtypes<Dtype::kBf16, Dtype::kE8m0, Dtype::kF32, Dtype::kF16>;
  const auto& [matrix, area] = weights;
  StreamRow<Isa, Decoder, kSpan> own[kMostStreamRows];
  for (int row = 0; row < rows.count; ++row) own[row].read(rows.all, rows.indices[row], area);
  const auto scales_in = [](const Weights& matrix, const Area& area) {
    Window grid = grid_in(matrix, matrix.scales, matrix.scale_dtype, area);
    if (matrix.block_columns > 1) grid.stride = 0;  // A tile's columns then share their scales.
    return grid;
  };
  // Of this area, and of the next.
  const Window codes[] = {codes_in(matrix, area), codes_in(next.matrix, next.area)};
  const Window grids[] = {scales_in(matrix, area), scales_in(next.matrix, next.area)};
  const int length = area.columns / kColumnStreams, lead = ceil_div(kLeadBytes, codes->run_bytes);
  const int num_groups = grids->run_bytes / bytes_of(matrix.scale_dtype);
  const int group_shift = std::countr_zero(unsigned(matrix.group));
  StreamScales scales;
  for (int column = 0; column < length; ++column) {
    const bool in_next = column + lead >= length;
    const int ahead = column + lead - in_next * length;
    ScaleDtypes::choose(matrix.scale_dtype, [&]<Dtype kDtype>() MEGAMOE_INLINE_LAMBDA {
      scales.read<kDtype>({*grids, column}, num_groups, grids->limit, {grids[in_next], ahead});
    });
    for (int row = 0; row < rows.count; ++row) {
      float* total = totals[row] + column;
      OfStreams<float> sums = {total[0], total[length], total[2 * length], total[3 * length]};
      sums = own[row].add_to(sums, {*codes, column}, {codes[in_next], ahead}, area.depth, scales,
                             group_shift);
      for (int stream = 0; stream < kColumnStreams; ++stream) total[stream * length] = sums[stream];
    }
  }
}

template <class Isa, class Decoder>
void stream(const ChosenRows& rows, const Submatrix& weights, const Submatrix& next,
            Totals totals) {
  const auto& [matrix, whole] = weights;
  const auto run = matrix.group == 32   ? stream_part<Isa, Decoder, 32>
                   : matrix.group == 64 ? stream_part<Isa, Decoder, 64>
                                        : stream_part<Isa, Decoder, kScaleBlock>;
  const auto part = [&](int depth) -> Submatrix {
    if (depth >= whole.end_depth()) return next;
    return {matrix, whole.part(whole.first_column, whole.columns, depth, kMostStreamDepth)};
  };
  for (int depth = whole.first_depth; depth < whole.end_depth(); depth += kMostStreamDepth) {
    run(rows, part(depth), part(depth + kMostStreamDepth), totals);
  }
}

}  // namespace
}  // namespace megamoe::cpu
