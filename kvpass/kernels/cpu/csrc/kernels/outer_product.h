// The register tile of attention. Each output lane sums its products from first to last, so the
// result does not depend on the tile's shape.
#pragma once

#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kOuterRows = 6;

// out[r][c] (+)= the sum over i < depth of a[r][i] * b[i][c]
template <class T>
struct OuterProduct {
  const float* a;
  Index a_stride;
  const T* b;
  Index b_stride;
  float* out;  // its rows are padded to whole vectors
  Index out_stride;
  Index depth;
  bool add_to_out;
  const T* next_b;  // fetched while this one is read: blocks are too short for the hardware to do it

  template <int Rows>
  void run(Index columns) const {
    // The widest power of two that leaves the tile in registers.
    constexpr int kFits = kAccumulators / Rows;
    constexpr int kVectors = kFits >= 8 ? 8 : kFits >= 4 ? 4 : 2;
    const Index done = sweep<Rows, kVectors>(0, columns);
    if (done < columns) tile<Rows, 1>(done, [&](const T* p) { return load(p, columns - done); });
  }

 private:
  template <int Rows, int Vectors>
  KVPASS_INLINE Index sweep(Index column, Index columns) const {
    for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
      tile<Rows, Vectors>(column, [](const T* p) { return load(p); });
    }
    if constexpr (Vectors > 1) return sweep<Rows, Vectors / 2>(column, columns);
    return column;
  }

  template <int Rows, int Vectors, class Load>
  KVPASS_INLINE void tile(Index column, Load load_b) const {
    Vec sums[Rows][Vectors];
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) {
        sums[r][c] = add_to_out ? load(out + r * out_stride + column + c * kLanes) : Vec{};
      }
    }
    const T* b_row = b + column;
    const Index ahead = reinterpret_cast<std::intptr_t>(next_b) - reinterpret_cast<std::intptr_t>(b);
    for (Index i = 0; i < depth; ++i, b_row += b_stride) {
      KVPASS_UNROLL for (Index at = 0; at < Vectors * kLanes * Index(sizeof(T)); at += kCacheLine) {
        prefetch(b_row, ahead + at);
      }
      // Hold the smaller side in registers and stream the other.
      if constexpr (Rows < Vectors) {
        Vec left[Rows];
        KVPASS_UNROLL for (int r = 0; r < Rows; ++r) left[r] = splat(a[r * a_stride + i]);
        KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) {
          const Vec right = in_register(load_b(b_row + c * kLanes));
          KVPASS_UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = madd(left[r], right, sums[r][c]);
        }
      } else {
        Vec right[Vectors];
        KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) right[c] = load_b(b_row + c * kLanes);
        KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
          const Vec left = splat(a[r * a_stride + i]);
          KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = madd(left, right[c], sums[r][c]);
        }
      }
    }
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c)
          store(out + r * out_stride + column + c * kLanes, sums[r][c]);
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
