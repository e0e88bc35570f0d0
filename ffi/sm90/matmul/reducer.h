// Sums the ranks' partial results, a piece at a time. docs/internals/matmul.md has the protocol.
//
// Partial tiles stay in the workspace of the rank that made them, so no math warp waits for NVLink.
// The owner of a row reads it from every rank, in rank order. Only a few rows are pushed instead.
#pragma once

#include "gpu/elements.h"
#include "gpu/meeting.h"
#include "sm90/matmul/schedule.h"

namespace megamoe::matmul {

// Waits until every rank has finished its earlier calls and begun this one. False if one has not.
DEVICE bool ranks_have_met(const Params& params) {
  return wait_for_count(&params.counters->meeting.verdict, Meeting::kMet) == Meeting::kMet;
}

// Only after ranks_have_met: the meeting counts this call.
DEVICE uint32_t current_round(const Peers& peers) {
  return hw::load(&peers.header(peers.rank)->rounds_done);
}

// Raises this rank's entry of `flags` on every rank. Each lane releases what it has written or
// acquired, so all must know of what the flags announce.
DEVICE void raise_everywhere(const Peers& peers, uint32_t* flags, uint32_t round) {
#pragma unroll 1
  for (int peer = hw::lane_idx(); peer < peers.size; peer += hw::kWarpSize) {
    hw::store_release<hw::Scope::kSystem>(peers.on(peer, flags) + peers.rank, round);
  }
}

// Room in shared memory for one more load of a warp to be in flight, beyond those in registers.
using StagedLoad = hw::InShared<hw::Vector<uint32_t, 4>>[hw::kWarpSize];

// For any warp. Pieces go by ticket, so the math warps can join in when their tiles are done.
template <class Tiling, int kStagedLoads>
class Reducer {
 public:
  DEVICE Reducer(const Params& params, StagedLoad* staged) : params_(params), staged_(staged) {}

  // Sums are collected `lag` tickets after they were made, by when they have arrived. A wait for
  // one cannot deadlock: on its owner, only waits for earlier pieces come before it.
  DEVICE void run(int lag) {
    ranks_have_met(params_);
    round_ = current_round(params_.peers);
    const Raster& pieces = ownership().pieces;
    if (ownership().kind != Ownership::kTwoShot) lag = 0;
    if (lag > pieces.size()) lag = pieces.size();
#pragma unroll 1
    for (int ticket = next_ticket(); ticket < pieces.size() + lag; ticket = next_ticket()) {
      if (ticket < pieces.size()) sum_piece(ticket);
      if (lag > 0 && ticket >= lag) collect_piece(ticket - lag);
    }
  }

 private:
  using Values = float[kLaneColumns];

  DEVICE const Ownership& ownership() const { return params_.ownership; }

  DEVICE int next_ticket() const {
    const bool first_lane = hw::lane_idx() == 0;
    return hw::shuffle(first_lane ? hw::add_relaxed(&params_.counters->pieces_taken, 1) : 0, 0);
  }

  // Rows [first, end) among an owner's, and this lane's first column.
  struct Piece {
    int first, end, column;
  };

  DEVICE Piece locate(int piece) const {
    const Cell cell = ownership().pieces.cell(piece);
    const int first = ownership().first_row + cell.row * ownership().piece_rows;
    return {first > 0 ? first : 0, first + ownership().piece_rows,
            cell.column * kPieceColumns + hw::lane_idx() * kLaneColumns};
  }

  DEVICE uint32_t* piece_flags(int piece) const {
    return params_.exchange.piece_flags + int64_t{piece} * params_.peers.size;
  }

  DEVICE int64_t element(int row, int column) const {
    return int64_t{row} * params_.problem.n + column;
  }

  DEVICE void sum_piece(int idx) {
    const Ownership::Kind kind = ownership().kind;
    const Peers& peers = params_.peers;
    const auto row_of = [&](int own_row) {
      return ownership().row_of(kind == Ownership::kOneShot ? 0 : peers.rank, own_row);
    };
    Piece piece = locate(idx);
    int awaited_tile = -1;
    bool arrived = true;
#pragma unroll 1
    for (int own_row = piece.first; own_row < piece.end; ++own_row) {
      const int row = row_of(own_row);
      if (row >= params_.problem.m) {
        piece.end = own_row;
      } else if (row / Tiling::kRows != awaited_tile) {
        arrived = arrived && wait_for_tiles(row, piece.column);
        awaited_tile = row / Tiling::kRows;
      }
    }
    sum_rows(piece, row_of, 0, peers.size, arrived, [&](Values& sums, int own_row) {
      if (kind != Ownership::kTwoShot) return finish(sums, own_row, piece.column);
      if (arrived) send(sums, element(row_of(own_row), piece.column));
    });
    hw::sync_warp();
    if (kind == Ownership::kTwoShot && arrived) raise_everywhere(peers, piece_flags(idx), round_);
  }

  // The second shot. The owners' runs are one piece long, so their pieces lie one after another.
  DEVICE void collect_piece(int idx) {
    const Peers& peers = params_.peers;
    const Piece own = locate(idx);
    const int m = params_.problem.m, end = own.end * peers.size;
    const Piece all = {own.first * peers.size, end < m ? end : m, own.column};
    const bool arrived = wait_for_flags(piece_flags(idx), peers.size);
    sum_rows(
        all, [](int row) { return row; }, peers.rank, peers.rank + 1, arrived,
        [&](Values& sums, int row) { finish(sums, row, all.column); });
  }

  // For every rank's tiles under one row of a piece.
  DEVICE bool wait_for_tiles(int row, int column) const {
    const int first = column / kPieceColumns * kPieceColumns, left = params_.problem.n - first;
    const int tiles = ceil_div(left < kPieceColumns ? left : kPieceColumns, Tiling::kColumns);
    return wait_for_flags(tile_flags<Tiling>(params_, row, first), tiles * params_.peers.size);
  }

  // The lanes share the flags, which are in rank order over and over.
  DEVICE bool wait_for_flags(uint32_t* flags, int count) const {
    const Peers& peers = params_.peers;
    bool raised = true;
#pragma unroll 1
    for (int idx = hw::lane_idx(); idx < count && raised; idx += hw::kWarpSize) {
      raised = wait_for_peer(peers, idx % peers.size, [&] {
        return hw::load_acquire<hw::Scope::kSystem>(flags + idx) == round_;
      });
    }
    if (!raised) hw::store_release<hw::Scope::kSystem>(peers.status, failure_so_far(peers));
    // Passes each lane's acquires on to the others.
    hw::sync_warp();
    return hw::all_lanes(raised);
  }

  // Calls done(sums, row) for each row of a piece, with its sum over ranks [first_rank, end_rank),
  // or NaN unless `arrived`. A sum is rounded to the wire dtype as the second shot would round it,
  // so that a row's bits do not depend on how many rows there are.
  //
  // NVLink's latency is hidden only by loads in flight, so a batch of them runs on into later rows.
  template <class RowOf, class Done>
  DEVICE void sum_rows(Piece piece, RowOf row_of, int first_rank, int end_rank, bool arrived,
                       Done done) const {
    if (piece.column >= params_.problem.n) return;
    struct Term {
      int row, rank;
    };
    const auto after = [&](Term term) {
      return term.rank + 1 < end_rank ? Term{term.row, term.rank + 1}
                                      : Term{term.row + 1, first_rank};
    };
    with_wide_float(params_.problem.wire_dtype, [&](auto type) {
      using Wire = Packed<decltype(type)::value, kLaneColumns>;
      constexpr int kInFlight = 4 / Wire::kVectors, kStaged = kStagedLoads / Wire::kVectors;
      Values sums = {};
#pragma unroll 1
      for (Term term = {piece.first, first_rank}; term.row < piece.end;) {
        Wire parts[kInFlight] = {};
        Term ahead = term;
#pragma unroll
        for (Wire& part : parts) {
          if (arrived && ahead.row < piece.end) {
            part.load(params_.partials[ahead.rank], element(row_of(ahead.row), piece.column));
          }
          ahead = after(ahead);
        }
        if constexpr (kStaged > 0) {
#pragma unroll 1
          for (int i = 0; i < kStaged && arrived && ahead.row < piece.end;
               ++i, ahead = after(ahead)) {
            stage<Wire>(i, params_.partials[ahead.rank], element(row_of(ahead.row), piece.column));
          }
          hw::wait_for_copies();
        }
#pragma unroll 1
        for (int i = 0; i < kInFlight + kStaged && term.row < piece.end; ++i, term = after(term)) {
          if (term.rank == first_rank) fill(sums, arrived ? -0.0f : NAN);
          add(sums, parts[0]);
#pragma unroll
          for (int j = 1; j < kInFlight; ++j) parts[j - 1] = parts[j];
          if (i < kStaged) parts[kInFlight - 1] = staged<Wire>(i);
          if (term.rank + 1 < end_rank) continue;
          const Wire rounded = Wire::from(sums);
#pragma unroll
          for (int j = 0; j < kLaneColumns; ++j) sums[j] = rounded[j];
          done(sums, term.row);
        }
      }
    });
  }

  template <class Wire>
  DEVICE void stage(int idx, const uint8_t* rows, int64_t element) const {
    const uint8_t* first = rows + element * (sizeof(Wire) / kLaneColumns);
#pragma unroll
    for (int i = 0; i < Wire::kVectors; ++i) {
      hw::copy_async<16>(&staged_[idx * Wire::kVectors + i][hw::lane_idx()], first + 16 * i);
    }
  }

  template <class Wire>
  DEVICE Wire staged(int idx) const {
    Wire wire;
#pragma unroll
    for (int i = 0; i < Wire::kVectors; ++i) {
      wire.vectors[i] = staged_[idx * Wire::kVectors + i][hw::lane_idx()];
    }
    return wire;
  }

  // A sum replaces the partial results that went into it, which no other rank reads.
  DEVICE void send(const Values& sums, int64_t element) const {
    with_wide_float(params_.problem.wire_dtype, [&](auto type) {
      const auto packed = Packed<decltype(type)::value, kLaneColumns>::from(sums);
#pragma unroll 1
      for (int rank = 0; rank < params_.peers.size; ++rank)
        packed.store(params_.partials[rank], element);
    });
  }

  DEVICE void finish(Values& sums, int out_row, int column) const {
    const Problem& problem = params_.problem;
    const int64_t out_element = element(out_row, column);
    if (problem.bias) add_from<Dtype::kF32>(sums, problem.bias, column);
    if (problem.residual) {
      with_wide_float(problem.residual_dtype, [&](auto type) {
        add_from<decltype(type)::value>(sums, problem.residual, out_element);
      });
    }
    with_wide_float(problem.out_dtype, [&](auto type) {
      Packed<decltype(type)::value, kLaneColumns>::from(sums).store(problem.out, out_element);
    });
  }

  static DEVICE void fill(Values& sums, float value) {
#pragma unroll
    for (float& sum : sums) sum = value;
  }

  template <Dtype kType>
  static DEVICE void add(Values& sums, const Packed<kType, kLaneColumns>& terms) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) sums[i] += terms[i];
  }

  template <Dtype kType>
  static DEVICE void add_from(Values& sums, const void* array, int64_t element) {
    Packed<kType, kLaneColumns> terms;
    terms.load(array, element);
    add(sums, terms);
  }

  const Params& params_;
  StagedLoad* staged_;
  uint32_t round_ = 0;
};

}  // namespace megamoe::matmul
