// Rotates rows of weights, and finds for each group the scale and the codes that lose least.
#pragma once

#include "rounded_inputs.h"

namespace kvpass::KVPASS_VARIANT {

class GroupRounder {
 public:
  GroupRounder(const Packing& packing, bool is_quick)
      : packing_(packing), levels_(levels_of(packing)), top_((1 << packing.bits) - 1), is_quick_(is_quick) {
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
    const int first = is_quick_ ? kFirstQuickTrial : 0, end = is_quick_ ? first + kQuickTrials : kTrials;
    for (int trial = first; trial < end && most > 0x1p-60f; ++trial) {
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
  static constexpr int kTrials = 18, kFirstQuickTrial = 6, kQuickTrials = 4;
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
  bool is_quick_;
};

// The part of a chunk's codes that is `width` bits wide, from bit `at` on. `words` are one row's.
KVPASS_INLINE void store_part(char* words, const std::uint32_t* codes, Index width, Index at) {
  for (Index word = 0; word < width; ++word) {
    std::uint32_t joined = 0;
    for (Index i = 0; i * width < 8; ++i)
      joined |= (*codes++ >> at & 0x01010101u * ((1u << width) - 1)) << i * width;
    __builtin_memcpy(words + (at + word) * kWordsBytes, &joined, 4);
  }
}

inline void round_row(const RoundWeights& op, const GroupRounder& rounder, Index i) {
  const Packing& packing = *op.matrix.packing;
  const Index bits = packing.bits, low_bits = bits == 8 ? 8 : bits >= 4 ? 4 : 2, lane = i % kPanel;
  for (Index k = 0; k < packing.columns; k += kRotation) {
    Vec values[kRotationVectors];
    with_type(op.x.dtype, [&](auto type) {
      for (Index v = 0, at = k; v < kRotationVectors; ++v, at += kLanes) {
        values[v] =
            at < packing.columns ? load(row<decltype(type)>(op.x, i) + at, packing.columns - at) : Vec{};
      }
    });
    for (int v = 0; v < kRotationVectors; ++v) {
      values[v] = values[v] / input_factors(op.matrix, k + v * kLanes) / kRotation;
    }
    rotate(values);
    std::uint32_t codes[kRotation / 4];
    const float scale = row(op.out, i)[k / kRotation] =
        rounder.round(values, reinterpret_cast<std::uint8_t*>(codes));

    char* slab = const_cast<char*>(slab_of(op.matrix, (packing.first_row + i) / kPanel, k / kSlab));
    store(reinterpret_cast<F16*>(slab) + k % kSlab / kRotation * kPanel + lane, splat(scale), 1);
    for (Index chunk = 0; chunk < kRotation / kChunk; ++chunk) {
      char* words = slab + packing.codes_at + (k % kSlab / kChunk + chunk) * bits * kWordsBytes + 4 * lane;
      store_part(words, codes + chunk * kChunkSteps, low_bits, 0);
      store_part(words, codes + chunk * kChunkSteps, bits - low_bits, low_bits);
    }
  }
}

inline void run(const RoundWeights& op, const Step&, Index rows, Worker& worker) {
  const Packing& packing = *op.matrix.packing;
  const GroupRounder rounder(packing, op.is_quick);
  for_each_task(worker, ceil_div(rows, kPanel), [&](Index panel) {
    __builtin_memset(const_cast<char*>(slab_of(op.matrix, packing.first_row / kPanel + panel, 0)), 0,
                     packing.panel_bytes);
    for (Index i = panel * kPanel; i < lesser(rows, (panel + 1) * kPanel); ++i) round_row(op, rounder, i);
  });
}

}  // namespace kvpass::KVPASS_VARIANT
