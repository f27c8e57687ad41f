// Dot products of weight rows with tokens' inputs, summed in one order for any number of tokens.
//
// A row is cut into slabs by its length alone. Within a slab each lane sums every kStep-th product
// from first to last, sum_each() adds the lanes, and the slabs are added from first to last. The two
// routes below differ only in how they feed the same register tile.
#pragma once

#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

template <class Dot>
struct Matmul {
  using Register = typename Dot::Register;
  using Element = typename Dot::Element;
  static constexpr Index kStep = Dot::kStep;
  // The rows that many_tokens() repacks at a time: enough to reuse the inputs, yet within the L2 cache.
  static constexpr Index kPanelRows = 48;
  // How far ahead few_tokens() fetches weights: over the page boundaries at which the hardware stops.
  static constexpr Index kLeadBytes = 1536;
  static_assert(kPanelRows % kLanes == 0 && kPanelRows % kTileRows == 0);

  Index width, tokens;
  Index steps = ceil_div(width, kStep);
  Index slabs = ceil_div(steps, kSlabBytes / sizeof(Register));
  Index slab_steps = ceil_div(steps, slabs);
  Register* inputs = nullptr;  // [token tile][step][token in the tile]

  Index tile_tokens(Index first_token) const { return lesser(kTileTokens, tokens - first_token); }

  template <class T>
  static KVPASS_INLINE Register read(const T* p, Index available) {
    if (available >= kStep) return Dot::read(p);
    T padded[kStep] = {};
    for (Index i = 0; i < available; ++i) padded[i] = p[i];
    return Dot::read(padded);
  }

  void pack_inputs(const Operand& x, Index first_token) const {
    Register* packed = inputs + first_token * steps;
    const Index count = tile_tokens(first_token);
    for (Index k = 0; k < width; k += kStep) {
      for (Index t = 0; t < count; ++t) *packed++ = read(row(x, first_token + t) + k, width - k);
    }
  }

  // The register tile. weight(r, step) yields row r's register; sum(r, t) is where a result goes.
  template <int Tokens, class Weight, class Sum>
  static KVPASS_INLINE void tile(const Register* x, Index count, Weight weight, Sum sum) {
    Vec sums[kTileRows][Tokens];
    KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) {
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) sums[r][t] = Vec{};
    }
#pragma GCC unroll 4
    for (Index step = 0; step < count; ++step, x += Tokens) {
      Register w[kTileRows];
      KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) w[r] = in_register(weight(r, step));
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Register input = in_register(x[t]);
        KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) sums[r][t] =
            Dot::accumulate(w[r], input, sums[r][t]);
      }
    }
    KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) {
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) sum(r, t) = sums[r][t];
    }
  }

  Index few_tokens_lanes() const { return tokens * kTileRows * slabs * kLanes; }

  // sums[token][i] = weight[first + i] . input[token] for i < count, reading the weights in place.
  // The tile's rows come from far-apart runs: a few long streams are what a prefetcher follows best.
  template <class W>
  void few_tokens(const Operand& weight, Index first, Index count, float* sums, Index stride,
                  Vec* lanes) const {
    const Index run = ceil_div(count, kTileRows);
    const auto lanes_of = [&](Index token, Index r, Index slab) {
      return lanes + ((token * kTileRows + r) * slabs + slab) * kLanes;
    };
    for (Index group = 0; group < run; group += kLanes) {
      for (Index i = group; i < lesser(group + kLanes, run); ++i) {
        for (Index slab = 0; slab < slabs; ++slab) {
          const W* rows[kTileRows];
          for (Index r = 0; r < kTileRows; ++r) {
            rows[r] = row<W>(weight, first + lesser(r * run + i, count - 1)) + slab * slab_steps * kStep;
          }
          slab_in_place(rows, slab, lanes_of(0, 0, slab) + (i - group));
        }
      }
      for (Index token = 0; token < tokens; ++token) {
        for (Index r = 0; r < kTileRows; ++r) {
          Vec total = sum_each(lanes_of(token, r, 0));
          for (Index slab = 1; slab < slabs; ++slab) total += sum_each(lanes_of(token, r, slab));
          const Index start = r * run + group;
          store(sums + token * stride + start, total, lesser(run - group, count - start));
        }
      }
    }
  }

  template <class W>
  KVPASS_INLINE void slab_in_place(const W* const* rows, Index slab, Vec* lanes) const {
    const Index first_step = slab * slab_steps, count = lesser(slab_steps, steps - first_step);
    const Index available = width - first_step * kStep;
    for (Index token = 0; token < tokens; token += kTileTokens) {
      with_count<kTileTokens>(tokens - token, [&](auto n) {
        const Register* x = inputs + token * steps + first_step * n;
        const auto sum = [&](int r, int t) -> Vec& {
          return lanes[((token + t) * kTileRows + r) * slabs * kLanes];
        };
        if (count * kStep <= available) {
          const auto weight_at = [&](int r, Index step) {
            prefetch(rows[r] + step * kStep, kLeadBytes);
            return Dot::read(rows[r] + step * kStep);
          };
          tile<n>(x, count, weight_at, sum);
        } else {
          tile<n>(
              x, count,
              [&](int r, Index step) { return read(rows[r] + step * kStep, available - step * kStep); }, sum);
        }
      });
    }
  }

  // The same sums for count <= kPanelRows, with each slab of the weights widened once into `panel`.
  template <class W>
  void many_tokens(const Operand& weight, Index first, Index count, float* sums, Index stride,
                   Register* panel) const {
    Vec lanes[kTileTokens][kPanelRows] = {};
    for (Index first_step = 0; first_step < steps; first_step += slab_steps) {
      const Index length = lesser(slab_steps, steps - first_step);
      pack_panel<W>(weight, first, count, first_step, length, panel);
      for (Index token = 0; token < tokens; token += kTileTokens) {
        with_count<kTileTokens>(tokens - token, [&](auto n) {
          for (Index i = 0; i < count; i += kTileRows) {
            const Register* w = panel + i * length;
            // The next tile's inputs are in the L3 cache at best. Each of these sweeps fetches a share.
            constexpr Index kPitch = kTileTokens * sizeof(Register) * kTileRows / kPanelRows;
            const Register* x = inputs + token * steps + first_step * n;
            const Index ahead = kTileTokens * steps * sizeof(Register) + i / kTileRows * length * kPitch;
            const auto weight_at = [&](int r, Index step) {
              if (r == 0) prefetch(x, ahead + step * kPitch);
              return w[step * kTileRows + r];
            };
            tile<n>(x, length, weight_at, [&](int r, int t) -> Vec& { return lanes[t][i + r]; });
          }
        });
        for (Index t = 0; t < tile_tokens(token); ++t) {
          for (Index i = 0; i < count; i += kLanes) {
            float* sum = sums + (token + t) * stride + i;
            const Vec part = sum_each(lanes[t] + i);
            store(sum, first_step ? load(sum) + part : part);
          }
        }
      }
    }
  }

  template <class W>
  void pack_panel(const Operand& weight, Index first, Index count, Index first_step, Index length,
                  Register* panel) const {
    for (Index i = 0; i < count; i += kTileRows) {
      const W* rows[kTileRows];
      for (Index r = 0; r < kTileRows; ++r) rows[r] = row<W>(weight, first + lesser(i + r, count - 1));
      for (Index k = first_step * kStep; k < (first_step + length) * kStep; k += kStep) {
        KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r)* panel++ = read(rows[r] + k, width - k);
      }
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
