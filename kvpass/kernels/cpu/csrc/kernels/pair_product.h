// Attention's register tile where the CPU multiplies pairs of bf16 values, at twice the rate of floats.
// Each output lane sums its pairs from first to last, so the result does not depend on the tile's shape.
#pragma once

#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

// out[r][c] (+)= the sum over i < depth of bf16(a[r][i]) * b[i][c]
template <class Dot>
struct PairProduct {
  using Register = typename Dot::Register;
  static constexpr Index kStep = Dot::kStep;  // depth and columns are multiples of it

  const float* a;
  Index a_stride;
  const BF16* b;
  Index b_stride;
  float* out;
  Index out_stride;
  Index depth;
  bool add_to_out;
  const void* next_b;  // fetched while this one is read
  Register* rounded;   // room for the rows of `a`

  template <int Rows>
  void run(Index columns) const {
    round_rows<Rows>();
    Index column = 0;
    for (; column + 2 * kStep <= columns; column += 2 * kStep) tile<Rows, 2>(column);
    if (column < columns) tile<Rows, 1>(column);
  }

  // In the place of `b`: [pair of rows][column], with just so many vectors of columns.
  template <int Rows, int Vectors>
  void add_paired(const float* paired) const {
    round_rows<Rows>();
    Vec sums[Rows][Vectors];
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) sums[r][c] = load(out + r * out_stride + c * kLanes);
    }
    for (Index i = 0; i < depth / kStep; ++i) {
      for (Index pair = 0; pair < kStep / 2; ++pair, paired += Vectors * kLanes) {
        Register right[Vectors];
        KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) right[c] =
            in_register(load_as<Register>(paired + c * kLanes));
        add_pair(sums, i, pair, right);
      }
    }
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) store(out + r * out_stride + c * kLanes, sums[r][c]);
    }
  }

 private:
  template <int Rows>
  KVPASS_INLINE void round_rows() const {
    for (Index i = 0; i < depth / kStep; ++i) {
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) rounded[i * Rows + r] =
          Dot::read(a + r * a_stride + i * kStep);
    }
  }

  template <int Rows, int Vectors>
  KVPASS_INLINE void add_pair(Vec (&sums)[Rows][Vectors], Index step, Index pair,
                              const Register* right) const {
    const char* pairs = reinterpret_cast<const char*>(rounded + step * Rows);
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      const Register left =
          in_register(Register(Ints{} + load_as<std::int32_t>(pairs + r * sizeof(Register) + 4 * pair)));
      KVPASS_UNROLL for (int c = 0; c < Vectors; ++c) {
        sums[r][c] = in_register(Dot::accumulate(right[c], left, sums[r][c]));
      }
    }
  }

  // Of `Runs` times kStep columns.
  template <int Rows, int Runs>
  KVPASS_INLINE void tile(Index column) const {
    Vec sums[Rows][2 * Runs];
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < 2 * Runs; ++c) sums[r][c] = Vec{};
    }
    const BF16* b_rows = b + column;
    Index ahead = column * depth * Index(sizeof(BF16));
    for (Index i = 0; i < depth / kStep; ++i) {
      for (Index pair = 0; pair < kStep / 2; ++pair, b_rows += 2 * b_stride) {
        Register right[2 * Runs];
        KVPASS_UNROLL for (int c = 0; c < Runs; ++c) {
          prefetch(next_b, ahead), prefetch(next_b, ahead + sizeof(Register));
          ahead += 2 * sizeof(Register);
          Dot::interleave(Dot::read(b_rows + c * kStep), Dot::read(b_rows + b_stride + c * kStep),
                          right + 2 * c);
        }
        add_pair(sums, i, pair, right);
      }
    }
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      KVPASS_UNROLL for (int c = 0; c < 2 * Runs; ++c) {
        float* place = out + r * out_stride + column + c * kLanes;
        const Vec sum = Dot::in_order(sums[r][c & ~1], sums[r][c | 1], c % 2);
        store(place, add_to_out ? load(place) + sum : sum);
      }
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
