// Dot products of weight rows with tokens' inputs, summed in one order for any number of tokens.
//
// A row is cut into slabs by its length alone. Within a slab each lane sums every kStep-th product
// from first to last, sum_groups() and add_groups() or sum_four() add the lanes, and the slabs are added from
// first to last. The two routes below differ only in how they feed the same register tile.
#pragma once

#include "../ops/products.h"
#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

// As load_some() is.
template <class Dot, class T>
[[gnu::noinline]] static typename Dot::Register read_some(const T* p, Index count) {
  T padded[Dot::kStep] = {};
  for (Index i = 0; i < count; ++i) padded[i] = p[i];
  return Dot::read(padded);
}

template <class Dot>
struct Matmul {
  using Register = typename Dot::Register;
  using Element = typename Dot::Element;
  static constexpr Index kStep = Dot::kStep;
  // The rows that many_tokens() repacks at a time: enough to reuse the inputs, yet within the L2 cache.
  static constexpr Index kPanelRows = 48;
  // How far ahead few_tokens() fetches weights into the L2 cache, which keeps more reads in flight than
  // the L1 cache can. With more than two tokens, the reads must also last through their arithmetic.
  static constexpr Index kLeadBytes = 1024, kLongLeadBytes = 4096, kL1LeadBytes = 384;
  static_assert(kPanelRows % kLanes == 0 && kPanelRows % kTileRows == 0 && kTileRows <= 4);

  Index width, tokens;
  Index steps = ceil_div(width, kStep);
  Index slabs = ceil_div(steps, kSlabBytes / sizeof(Register));
  Index slab_steps = ceil_div(steps, slabs);
  Index tiles = ceil_div(tokens, kTileTokens);
  Index tile_size = ceil_div(tokens, greater(tiles, 1));  // 8 tokens run faster as 4 + 4 than as 6 + 2
  Register* inputs = nullptr;                             // [token tile][step][token in the tile]

  // For a call of many_tokens(). With more panels it waits less for memory, but has more sums to keep cached.
  Index panelled_rows() const { return kPanelRows * lesser(8, greater(1, 512 / greater(1, tokens))); }

  Index tile_tokens(Index first_token) const { return lesser(tile_size, tokens - first_token); }

  template <class T>
  static KVPASS_INLINE Register read(const T* p, Index available) {
    return __builtin_expect(available >= kStep, true) ? Dot::read(p) : read_some<Dot>(p, available);
  }

  // Calls body(W{}) with the type of the weight's elements.
  template <class Body>
  static KVPASS_INLINE void with_stored(const Operand& weight, Body body) {
    if constexpr (std::is_same_v<Dot, FloatDot>) {
      with_type(weight.dtype, body);
    } else {
      body(BF16{});
    }
  }

  static Index element_bytes(const Operand& weight) { return weight.dtype == DType::f32 ? 4 : 2; }

  static const char* address(const Operand& weight, Index row, Index column) {
    return static_cast<const char*>(weight.data) + (row * weight.stride + column) * element_bytes(weight);
  }

  // input(token) yields a token's floats.
  template <class Input>
  void pack_inputs(Index first_token, Input input) const {
    Register* packed = inputs + first_token * steps;
    const Index count = tile_tokens(first_token);
    const float* x[kTileTokens];
    for (Index t = 0; t < count; ++t) x[t] = input(first_token + t);
    for (Index k = 0; k < width; k += kStep) {
      for (Index t = 0; t < count; ++t) *packed++ = read(x[t] + k, width - k);
    }
  }

  // One step of the register tile. weight(r) yields row r's register.
  template <int Tokens, class Weight>
  static KVPASS_INLINE void add_step(Vec (&sums)[Tokens][4], const Register* x, Weight weight) {
    Register w[kTileRows];
    KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) w[r] = in_register(weight(r));
    KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
      const Register input = in_register(x[t]);
      KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) sums[t][r] = Dot::accumulate(w[r], input, sums[t][r]);
    }
  }

  // The register tile. weight(r, step) yields row r's register; take(t, sums) gets a token's results.
  // If the rows end in part of a step, `ends` has their registers for it.
  template <int Tokens, bool Unrolled, class Weight, class Take>
  static KVPASS_INLINE void tile(const Register* x, Index count, Weight weight, const Register* ends,
                                 Take take) {
    Vec sums[Tokens][4];
    KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
      KVPASS_UNROLL for (int r = 0; r < 4; ++r) sums[t][r] = Vec{};
    }
    const auto add = [&](Index step) __attribute__((always_inline)) {
      add_step(sums, x, [&](int r) __attribute__((always_inline)) { return weight(r, step); });
    };
    if constexpr (Unrolled) {
#pragma GCC unroll 4
      for (Index step = 0; step < count; ++step, x += Tokens) add(step);
    } else {
      for (Index step = 0; step < count; ++step, x += Tokens) add(step);
    }
    if (ends) add_step(sums, x, [&](int r) __attribute__((always_inline)) { return ends[r]; });
    KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) take(t, sums[t]);
  }

  // sums[token][i] = weight[first + i] . input[token] for i < count, reading the weights in place.
  // The tile's rows come from far-apart runs: a few long streams are what a prefetcher follows best.
  template <class W>
  void few_tokens(const Operand& weight, Index first, Index count, float* sums, Index stride,
                  Quad* totals) const {
    const Index run = ceil_div(count, kTileRows);
    for (Index i = 0; i < run; ++i) {
      Index outputs[kTileRows];
      for (Index r = 0; r < kTileRows; ++r) outputs[r] = lesser(r * run + i, count - 1);
      for (Index first_step = 0; first_step < steps; first_step += slab_steps) {
        const W* rows[kTileRows];
        for (Index r = 0; r < kTileRows; ++r)
          rows[r] = row<W>(weight, first + outputs[r]) + first_step * kStep;
        slab_in_place(rows, first_step, totals);
      }
      for (Index token = 0; token < tokens; ++token) {
        KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) sums[token * stride + outputs[r]] =
            totals[token][r];
      }
    }
  }

  // Those that few_tokens() reads.
  static ReadAhead streams_of(const Operand& weight, Index first, Index count) {
    const Index run = ceil_div(count, kTileRows);
    ReadAhead ahead{{}, 0, run * weight.stride * element_bytes(weight)};
    for (Index s = 0; s < ReadAhead::kStreams; ++s) {
      ahead.streams[s] = std::uintptr_t(address(weight, first + lesser(s % kTileRows * run, count - 1), 0));
    }
    return ahead;
  }

  template <class W>
  KVPASS_INLINE void slab_in_place(const W* const* rows, Index first_step, Quad* totals) const {
    const Index available = lesser(slab_steps * kStep, width - first_step * kStep), count = available / kStep;
    Register padded[kTileRows];
    const Register* ends = available % kStep ? padded : nullptr;
    for (Index r = 0; ends && r < kTileRows; ++r) {
      padded[r] = read_some<Dot>(rows[r] + count * kStep, available % kStep);
    }
    for (Index token = 0; token < tokens; token += tile_size) {
      with_count<kTileTokens>(tile_tokens(token), [&](auto n) __attribute__((always_inline)) {
        tile_in_place<W, n>(rows, inputs + token * steps + first_step * n, count, ends, totals + token,
                            first_step > 0, token / tile_size);
      });
    }
  }

  // Not inlined, which leaves it all the general registers.
  template <class W, int Tokens>
  [[gnu::noinline]] void tile_in_place(const W* const* starts, const Register* x, Index count,
                                       const Register* ends, Quad* totals, bool adds, Index turn) const {
    constexpr Index kStepBytes = kStep * sizeof(W);
    constexpr bool kWholeLines = kStepBytes == kCacheLine, kIsAlone = Tokens <= 2;
    const W* rows[kTileRows];
    KVPASS_UNROLL for (int r = 0; r < kTileRows; ++r) rows[r] = starts[r];
    // Each tile of tokens fetches its share, so that memory is as busy during the last as during the first.
    const Index pitch = kIsAlone ? kStepBytes : ceil_div(kStepBytes, tiles), fetched = turn * count * pitch;
    const auto multiply = [&](auto is_straight, Index lead) __attribute__((always_inline)) {
      const auto weight_at = [&](int r, Index step) __attribute__((always_inline)) {
        is_straight ? prefetch(rows[r], lead + step * pitch) : prefetch_to_l2(rows[r], lead + step * pitch);
        if (kWholeLines && kIsAlone && !is_straight) prefetch(rows[r] + step * kStep, kL1LeadBytes);
        return Dot::read(rows[r] + step * kStep);
      };
      tile<Tokens, kIsAlone>(x, count, weight_at, ends,
                             [&](int t, const Vec* lanes) __attribute__((always_inline)) {
                               const Quad sum = sum_four(lanes);
                               totals[t] = adds ? totals[t] + sum : sum;
                             });
    };
    if constexpr (kWholeLines) {
      if (streams_into_l1)
        return multiply(std::true_type{}, tiles == 1 ? kStraightLeadBytes : kSlabBytes + fetched);
    }
    multiply(std::false_type{}, (tokens > 2 ? kLongLeadBytes : kLeadBytes) + fetched);
  }

  // The same sums, with each slab of up to kPanelRows rows widened once into `panel`.
  void many_tokens(const Operand& weight, Index first, Index count, float* sums, Index stride,
                   Register* panel) const {
    const Index most = round_up(ceil_div(count, ceil_div(count, kPanelRows)), kLanes);
    for (Index i = 0; i < count; i += most) {
      const Index rows = lesser(most, count - i), next_rows = lesser(most, count - i - rows);
      through_panel(weight, first + i, rows, next_rows, sums + i, stride, panel);
    }
  }

  // A slab of some rows, which is fetched bit by bit so that memory is busy while the one before is used.
  struct NextPanel {
    const void* start;
    Index rows, row_bytes, stride_bytes, offset = 0, row_offset = 0;

    KVPASS_INLINE void fetch(Index lines) {
      for (; lines > 0 && rows > 0; --lines) {
        prefetch_to_l2(start, row_offset + offset);
        if ((offset += kCacheLine) >= row_bytes) offset = 0, row_offset += stride_bytes, --rows;
      }
    }
  };

  [[gnu::noinline]] void through_panel(const Operand& weight, Index first, Index count, Index next_rows,
                                       float* sums, Index stride, Register* panel) const {
    // A tile of four rows takes the first steps of adding the lanes itself, and has a quarter as much to
    // store.
    constexpr int kFolded = kTileRows == 4 ? 4 : 1;
    Vec lanes[kTileTokens][kPanelRows / kFolded] = {};
    for (Index first_step = 0; first_step < steps; first_step += slab_steps) {
      const Index length = lesser(slab_steps, steps - first_step);
      with_stored(weight, [&](auto type) {
        pack_panel<decltype(type)>(weight, first, count, first_step, length, panel);
      });
      const bool is_last = first_step + length == steps;
      // A row seldom begins with a cache line, so it reaches into one more.
      NextPanel next{address(weight, first + is_last * count, !is_last * (first_step + length) * kStep),
                     is_last ? next_rows : count, slab_steps * kStep * element_bytes(weight) + kCacheLine,
                     weight.stride * element_bytes(weight)};
      const Index lines =
          ceil_div(next.rows * next.row_bytes, kCacheLine * tiles * ceil_div(count, kTileRows));
      for (Index token = 0; token < tokens; token += tile_size) {
        with_count<kTileTokens>(tile_tokens(token), [&](auto n) {
          for (Index i = 0; i < count; i += kTileRows) {
            next.fetch(lines);
            const Register* w = panel + i * length;
            // The next tile's inputs are in the L3 cache at best. Each of these sweeps fetches a share.
            constexpr Index kPitch = kTileTokens * sizeof(Register) * kTileRows / kPanelRows;
            const Register* x = inputs + token * steps + first_step * n;
            const Index ahead = tile_size * steps * sizeof(Register) + i / kTileRows * length * kPitch;
            const auto weight_at = [&](int r, Index step) {
              if (r == 0) prefetch(x, ahead + step * kPitch);
              return w[step * kTileRows + r];
            };
            tile<n, true>(x, length, weight_at, nullptr, [&](int t, const Vec* of_rows) {
              KVPASS_UNROLL for (int r = 0; r < kTileRows; r += kFolded) {
                lanes[t][(i + r) / kFolded] = kFolded == 4 ? sum_groups(of_rows) : of_rows[r];
              }
            });
          }
        });
        for (Index t = 0; t < tile_tokens(token); ++t) {
          for (Index i = 0; i < count; i += kLanes) {
            float* sum = sums + (token + t) * stride + i;
            Vec groups[kLanes / 4];
            KVPASS_UNROLL for (int g = 0; g < kLanes / 4; ++g) {
              groups[g] = kFolded == 4 ? lanes[t][i / 4 + g] : sum_groups(lanes[t] + i + 4 * g);
            }
            const Vec part = add_groups(groups);
            store(sum, first_step ? load(sum) + part : part);
          }
        }
      }
    }
  }

  template <class W>
  [[gnu::noinline]] void pack_panel(const Operand& weight, Index first, Index count, Index first_step,
                                    Index length, Register* panel) const {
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
