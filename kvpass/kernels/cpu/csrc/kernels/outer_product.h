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

  // The columns are whole vectors.
  template <int Rows>
  KVPASS_INLINE void run(Index columns) const {
    // The widest power of two that leaves the tile in registers.
    constexpr int kFits = kAccumulators / Rows;
    sweep<Rows, (kFits >= 8 ? 8 : kFits >= 4 ? 4 : 2)>(0, columns);
  }

 private:
  template <int Rows, int Vectors>
  KVPASS_INLINE void sweep(Index column, Index columns) const {
    for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes) tile<Rows, Vectors>(column);
    if constexpr (Vectors > 1) sweep<Rows, Vectors / 2>(column, columns);
  }

  // Holds the smaller side in registers and streams the other.
  template <int Rows, int Vectors>
  KVPASS_INLINE void add_products(Vec (&sums)[Rows][Vectors], const float* a_column, const T* b_row,
                                  int row) const {
    if constexpr (Rows < Vectors) {
      Vec left[Rows];
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) left[r] = splat(a_column[r * a_stride]);
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) {
        const Vec right = in_register(load_row(b_row + c * kLanes, row));
        KVPASS_UNROLL for (int r = 0; r < Rows; ++r) sums[r][c] = madd(left[r], right, sums[r][c]);
      }
    } else {
      Vec right[Vectors];
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) right[c] = load_row(b_row + c * kLanes, row);
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec left = splat(a_column[r * a_stride]);
        KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = madd(left, right[c], sums[r][c]);
      }
    }
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] void tile(Index column) const {
    Vec sums[Rows][Vectors];
    // Copies, or the compiler would read these again after each store.
    float* const corner = out + column;
    const Index pitch = out_stride;
    const auto place = [=](int i) __attribute__((always_inline)) {
      return corner + i / Vectors * pitch + i % Vectors * kLanes;
    };
    if (add_to_out) {
      KVPASS_UNROLL for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = load(place(i));
    } else {
      KVPASS_UNROLL for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};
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
        add_products(sums, a + i + row, b_row, row);
      }
    }
    KVPASS_UNROLL for (int i = 0; i < Rows * Vectors; ++i) store(place(i), sums[i / Vectors][i % Vectors]);
  }
};

}  // namespace kvpass::KVPASS_VARIANT
