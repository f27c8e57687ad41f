// Rotates rows of weights, and finds for each group the scale and the codes that lose least.
#pragma once

#include "rounded_inputs.h"

namespace kvpass::KVPASS_VARIANT {

class GroupRounder {
 public:
  explicit GroupRounder(const Packing& packing)
      : packing_(packing), levels_(levels_of(packing)), top_((1 << packing.bits) - 1) {
    Packing edges;
    for (int i = 1; i < 16; ++i) edges.levels[i] = (packing.levels[i - 1] + packing.levels[i] + 1) / 2;
    edges_ = levels_of(edges);
  }

  // Writes the group's codes and returns its scale.
  float round(const Vec* x, std::uint8_t* codes) const {
    const Index vectors = packing_.group / kLanes;
    const float most = largest_magnitude(x, vectors)[0];
    const float reach = packing_.zero - (packing_.has_levels ? packing_.levels[0] : 0);
    float best_inverse = 0, best_scale = most * 0, best_error = __builtin_inff();
    // Clipping the largest value a little makes the steps finer. The levels are lopsided, so signs matter.
    for (int trial = 0; trial < kTrials && most > 0x1p-60f; ++trial) {
      const float stretch = 1 + (trial / 2 - kTrials / 6) * kStretch / (top_ + 1);
      const float inverse = (trial % 2 ? -reach : reach) * stretch / most, guess = 1 / inverse;
      // Taken from what is left over, as the sums of the values themselves would cancel in fp32.
      Vec left_squares{}, products{}, squares{};
      for (Index i = 0; i < vectors; ++i) {
        const Vec level = level_of(code_of(x[i] * inverse)), left = madd(level, splat(-guess), x[i]);
        left_squares = madd(left, left, left_squares);
        products = madd(left, level, products);
        squares = madd(level, level, squares);
      }
      const float product = sum_lanes(products), change = product / sum_lanes(squares);
      const float error = sum_lanes(left_squares) - change * product;
      if (error < best_error) best_error = error, best_inverse = inverse, best_scale = guess + change;
    }
    for (Index i = 0; i < vectors; ++i) store_bytes(codes + i * kLanes, code_of(x[i] * best_inverse));
    return best_scale;
  }

 private:
  static constexpr int kTrials = 18;
  static constexpr float kStretch = 0.7f;

  KVPASS_INLINE Ints code_of(Vec x) const {
    const Vec highest = splat(packing_.has_levels ? 255 : top_);
    const Ints level = nearest(smaller(larger(x + float(packing_.zero), Vec{}), highest));
    if (!packing_.has_levels) return level;
    Ints code{};
    KVPASS_UNROLL for (int step = 8; step > 0; step /= 2) {
      code = level >= (look_up(edges_, code + step) & 255) ? code + step : code;
    }
    return code;
  }

  KVPASS_INLINE Vec level_of(Ints code) const {
    const Ints level = packing_.has_levels ? look_up(levels_, code) & 255 : code;
    return __builtin_convertvector(level - std::int32_t(packing_.zero), Vec);
  }

  const Packing& packing_;
  Ints levels_, edges_;
  int top_;
};

inline void run(const RoundWeights& op, const Step&, Index rows, Worker& worker) {
  const GroupRounder rounder(op.packing);
  const Index group = op.packing.group;
  for_each_row(worker, rows, [&](Index i) {
    for (Index k = 0; k < op.x.width; k += kRotation) {
      Vec values[kRotationVectors];
      for (int v = 0; v < kRotationVectors; ++v) values[v] = load(row(op.x, i) + k + v * kLanes) / kRotation;
      rotate(values);
      for (Index j = 0; j < kRotation; j += group) {
        row(op.out, i)[(k + j) / group] =
            rounder.round(values + j / kLanes, row<std::uint8_t>(op.codes, i) + k + j);
      }
    }
  });
}

}  // namespace kvpass::KVPASS_VARIANT
