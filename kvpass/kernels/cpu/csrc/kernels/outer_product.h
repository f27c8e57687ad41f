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
  Index depth;  // a multiple of the rows in a T
  bool add_to_out;
  const void* next_b;  // fetched while this one is read: blocks are too short for the hardware to do it

  template <int Rows>
  void run(Index columns) const {
    // The widest power of two that leaves the tile in registers.
    constexpr int kFits = kAccumulators / Rows;
    constexpr int kVectors = kFits >= 8 ? 8 : kFits >= 4 ? 4 : 2;
    const Index done = sweep<Rows, kVectors>(0, columns);
    if (done == columns) return;
    tile<Rows, 1>(done, [&](const T* p, int row) {
      T padded[kLanes] = {};
      for (Index i = 0; i < columns - done; ++i) padded[i] = p[i];
      return load_row(padded, row);
    });
  }

 private:
  template <int Rows, int Vectors>
  KVPASS_INLINE Index sweep(Index column, Index columns) const {
    for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) {
      tile<Rows, Vectors>(column, [](const T* p, int row) { return load_row(p, row); });
    }
    if constexpr (Vectors > 1) return sweep<Rows, Vectors / 2>(column, columns);
    return column;
  }

  // Holds the smaller side in registers and streams the other.
  template <int Rows, int Vectors, class Load>
  KVPASS_INLINE void add_products(Vec (&sums)[Rows][Vectors], const float* a_column, Load load_right) const {
    if constexpr (Rows < Vectors) {
      Vec left[Rows];
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) left[r] = splat(a_column[r * a_stride]);
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) {
        const Vec right = in_register(load_right(c));
        KVPASS_UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = madd(left[r], right, sums[r][c]);
      }
    } else {
      Vec right[Vectors];
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) right[c] = load_right(c);
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec left = splat(a_column[r * a_stride]);
        KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = madd(left, right[c], sums[r][c]);
      }
    }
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
    // Each tile fetches the next share of next_b, so that memory is read in order.
    constexpr Index kBytes = Vectors * kLanes * sizeof(T);
    Index ahead = column * depth / kRowsIn<T> * Index(sizeof(T));
    for (Index i = 0; i < depth; i += kRowsIn<T>, b_row += b_stride, ahead += kBytes) {
      KVPASS_UNROLL for (Index at = 0; at < kBytes; at += kCacheLine) prefetch(next_b, ahead + at);
      KVPASS_UNROLL for (int row = 0; row < kRowsIn<T>; ++row) {
        // Hidden, or the compiler would keep what it loaded for the next row, in registers that it lacks.
        if (row) asm("" : "+r"(b_row));
        add_products(sums, a + i + row, [&](int c) { return load_b(b_row + c * kLanes, row); });
      }
    }
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c)
          store(out + r * out_stride + column + c * kLanes, sums[r][c]);
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
