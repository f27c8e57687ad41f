// Products of bf16 weights with tokens' inputs on AMX's tiles, summed in one order for any number of tokens.
//
// The weights are the left factor, as their rows are already what a tile takes. The tokens are the columns of
// the right one. A sum starts from zero, and gains one instruction's 32 products at a time from first to
// last. Storing it between two instructions changes nothing, so the routes below give the same bits.
#pragma once

#include "matmul.h"
#include "tile_loops.h"

namespace kvpass::KVPASS_VARIANT {

struct TileMatmul {
  using Rows = Matmul<RoundedDot>;
  using Row = RoundedDot::Register;

  // The most tokens for few_tokens(): a tile of sums for each 16.
  static constexpr Index kFewTokens = 4 * kSide;
  // The rows that many_tokens() copies at a time, and the most steps of them: 32 KiB of the L1 cache's 48.
  static constexpr Index kPanelRows = 2 * kSide, kPanelSteps = 16;
  // How far ahead few_tokens() fetches each of its 16 streams into the L2 cache.
  static constexpr Index kLeadBytes = 512;
  // In huge pages, streams that lie a multiple of this apart would share two of the L2 cache's sets.
  static constexpr Index kAliasedBytes = 64 << 10;

  Index width, tokens;
  Index columns = lesser(tokens, kSide);  // of a tile of tokens
  Index steps = ceil_div(width, kTileDepth), token_tiles = ceil_div(tokens, kSide);
  float* inputs = nullptr;  // [token tile][step][kSide][column]: pairs of bf16 values

  // Tiles of fewer than 16 columns are written and read in whole vectors, which reach past their end.
  Index input_words() const { return token_tiles * steps * kSide * columns + kLanes; }
  Index by_row_words(Index rows) const { return round_up(rows, kSide) * token_tiles * columns + kLanes; }

  float* inputs_at(Index tile, Index step) const { return inputs + (tile * steps + step) * kSide * columns; }

  // For a batch of the tokens, which starts with a tile.
  TileMatmul batch(Index first_token, Index count) const {
    return {width, count, columns, steps, ceil_div(count, kSide), inputs_at(first_token / kSide, 0)};
  }

  // input(token) yields a token's floats. The last token fills the columns that are left.
  template <class Input>
  void pack_inputs(Index tile, Input input) const {
    const float* x[kSide];
    for (Index t = 0; t < kSide; ++t) x[t] = input(lesser(tile * kSide + t, tokens - 1));
    float* packed = inputs_at(tile, 0);
    for (Index k = 0; k < width; k += kTileDepth, packed += kSide * columns) {
      if (columns == 1) {
        store(packed, Vec(Rows::read(x[0] + k, width - k)));
        continue;
      }
      Vec pairs[kSide];
      for (int t = 0; t < kSide; ++t) pairs[t] = Vec(Rows::read(x[t] + k, width - k));
      transpose(pairs);
      KVPASS_UNROLL for (int pair = 0; pair < kSide; ++pair) store(packed + pair * columns, pairs[pair]);
    }
  }

  // sums[token][i] = weight[first + i] . input[token] for i < count, reading the weights in place.
  // A tile's rows come from 16 far-apart runs: long streams are what a prefetcher follows best.
  void few_tokens(const Operand& weight, Index first, Index count, float* sums, Index stride,
                  float* by_row) const {
    const Index pitch = token_tiles * columns;
    Index run = count / kSide;
    if (run > 1 && run * weight.stride * sizeof(BF16) % kAliasedBytes == 0) --run;
    if (tokens == 1) by_row = sums;
    with_count<kFewTokens / kSide>(token_tiles, [&](auto n) {
      if (run) stream<n>(weight, first, kSide, run, by_row);
      for (Index i = run * kSide; i < count; i += kSide) {
        stream<n>(weight, first + i, lesser(kSide, count - i), 1, by_row + i * pitch);
      }
    });
    for (Index i = 0; i < count && tokens > 1; i += kSide) {
      for (Index token = 0; token < tokens; token += kSide) {
        transpose_tile(by_row + i * pitch + token, pitch, sums + token * stride + i, stride);
      }
    }
  }

  // The starts of some that few_tokens() reads.
  static ReadAhead streams_of(const Operand& weight, Index first, Index count) {
    const Index share = greater(count / kSide * kSide / ReadAhead::kStreams, 1);
    ReadAhead ahead{{}, 0, share * weight.stride * Index(sizeof(BF16))};
    for (Index s = 0; s < ReadAhead::kStreams; ++s) {
      ahead.streams[s] = std::uintptr_t(row<BF16>(weight, first + lesser(s * share, count - 1)));
    }
    return ahead;
  }

  // The same sums. A panel of the weights stays in the L1 cache, and a slab of the inputs in the L2 cache.
  // It is a copy because rows that lie a multiple of 4 KiB apart would share a few of the cache's sets.
  void many_tokens(const Operand& weight, Index first, Index count, float* sums, Index stride,
                   Row* panel) const {
    configure_tiles(kSide, kSide, kSide);
    const Index slab_steps = ceil_div(steps, ceil_div(steps, kPanelSteps));
    const Index panels = ceil_div(count, kPanelRows), blocks = ceil_div(token_tiles, 2);
    // Weights that the last block fetched would come too late.
    const Index early_blocks = greater(blocks - 1, 1), row_bytes = weight.stride * sizeof(BF16);
    for (Index step = 0; step < steps; step += slab_steps) {
      const Index length = lesser(slab_steps, steps - step), next_step = (step + length) % steps;
      for (Index p = 0, i = 0; p < panels; ++p, i += kPanelRows) {
        const Index rows = lesser(kPanelRows, count - i);
        pack_panel(weight, first + i, rows, step, length, panel);
        // Meanwhile each block fetches its share of the next panel, and of its own tokens' next slab.
        const bool is_last = p + 1 == panels;
        const BF16* next = row<BF16>(weight, first + (is_last ? 0 : i + kPanelRows)) +
                           (is_last ? next_step : step) * kTileDepth;
        const Index next_rows = is_last && next_step == 0 ? 0 : kPanelRows;
        for (Index b = 0; b < blocks; ++b) {
          const Ahead of_weights =
              share_of(next, row_bytes, b < early_blocks ? next_rows : 0, b, early_blocks);
          const Ahead of_inputs = share_of(inputs_at(2 * b, next_step), kCacheLine, kSide, p, panels);
          with_count<2>(ceil_div(rows, kSide), [&](auto row_tiles) {
            with_count<2>(token_tiles - 2 * b, [&](auto n) {
              block<row_tiles, n>(panel, 2 * b, step, length, sums + 2 * b * kSide * stride + i, stride,
                                  of_weights, of_inputs);
            });
          });
        }
      }
    }
  }

 private:
  // Cache lines to fetch at a block's first step. They are only hints, so they need not be valid.
  struct Ahead {
    const void* base;
    Index begin, end, apart;  // in bytes
  };

  static Ahead share_of(const void* base, Index apart, Index lines, Index part, Index parts) {
    return {base, lines * part / parts * apart, lines * (part + 1) / parts * apart, apart};
  }

  static KVPASS_INLINE void fetch(const Ahead& ahead, Index offset) {
    for (Index at = ahead.begin; at < ahead.end; at += ahead.apart) prefetch_to_l2(ahead.base, at + offset);
  }

  static KVPASS_INLINE void transpose_tile(const float* from, Index from_stride, float* to, Index to_stride) {
    Vec v[kSide];
    KVPASS_UNROLL for (int i = 0; i < kSide; ++i) v[i] = load(from + i * from_stride);
    transpose(v);
    KVPASS_UNROLL for (int i = 0; i < kSide; ++i) store(to + i * to_stride, v[i]);
  }

  // by_row[i][token], for `height` runs of `run` rows each.
  template <int Tiles>
  [[gnu::noinline]] void stream(const Operand& weight, Index first, Index height, Index run,
                                float* by_row) const {
    configure_tiles(height, kSide, columns);
    const Index apart = run * weight.stride * sizeof(BF16), whole_steps = width / kTileDepth;
    const Index words = columns, pitch = Tiles * words, tiles_apart = 4 * steps * kSide * words;
    const float* x = inputs;
    const auto fetch_ahead = [&](const BF16* rows, Index lead) __attribute__((always_inline)) {
      KVPASS_UNROLL for (int r = 0; r < kSide; ++r) prefetch_to_l2(rows, r * apart + lead);
    };
    for (Index at = 0; at < kLeadBytes; at += kCacheLine) fetch_ahead(row<BF16>(weight, first), at);
    for (Index i = 0; i < run; ++i) {
      const BF16* rows = row<BF16>(weight, first + i);
      unrolled<Tiles>([](auto t) { tiles::zero<kSums + t>(); });
      in_turns(whole_steps, [&](Index step, auto turn) __attribute__((always_inline)) {
        fetch_ahead(rows + step * kTileDepth, kLeadBytes);
        multiply_across<Tiles, turn>(rows + step * kTileDepth, apart, x + step * kSide * words, 4 * words,
                                     tiles_apart);
      });
      if (whole_steps < steps) {
        // What follows a row's end may be NaN, or not be there.
        Row ends[kSide];
        for (Index r = 0, k = whole_steps * kTileDepth; r < height; ++r) {
          ends[r] = Rows::read(row<BF16>(weight, first + r * run + i) + k, width - k);
        }
        multiply_across<Tiles, 0>(ends, sizeof(Row), inputs_at(0, whole_steps), 4 * words, tiles_apart);
      }
      unrolled<Tiles>(
          [&](auto t) { tiles::store<kSums + t>(by_row + i * pitch + t * words, 4 * run * pitch); });
    }
  }

  // As [step][row]. The last row fills the tile that it is in.
  void pack_panel(const Operand& weight, Index first, Index rows, Index first_step, Index length,
                  Row* panel) const {
    const Index available = width - first_step * kTileDepth;
    for (Index r = 0; r < round_up(rows, kSide); ++r) {
      const BF16* from = row<BF16>(weight, first + lesser(r, rows - 1)) + first_step * kTileDepth;
      for (Index step = 0; step < length; ++step) {
        panel[step * kPanelRows + r] = Rows::read(from + step * kTileDepth, available - step * kTileDepth);
      }
    }
  }

  // Adds a panel's products with up to 32 tokens to their sums. Each tile that is loaded serves two products.
  // Until the last slab, a tile of `sums` has the tokens as its columns.
  template <int RowTiles, int TokenTiles>
  [[gnu::noinline]] void block(const Row* panel, Index tile, Index first_step, Index length, float* sums,
                               Index stride, const Ahead& of_weights, const Ahead& of_inputs) const {
    const auto for_each_tile = [&](auto body) __attribute__((always_inline)) {
      unrolled<TokenTiles>([&](auto t) {
        unrolled<RowTiles>([&](auto r) {
          body(Count<kSums + 2 * decltype(t)::value + r>{}, sums + (t * stride + r) * kSide);
        });
      });
    };
    if (first_step == 0) {
      for_each_tile([](auto sum, float*) { tiles::zero<sum>(); });
    } else {
      for_each_tile([&](auto sum, float* place) { tiles::load<sum>(place, 4 * stride); });
    }
    const char* x = reinterpret_cast<const char*>(inputs_at(tile, first_step));
    const Index tiles_apart = steps * tiles::kBytes;
    for (Index step = 0; step < length; ++step, x += tiles::kBytes, panel += kPanelRows) {
      unrolled<TokenTiles>([&](auto t) __attribute__((always_inline)) {
        constexpr int kTile = t;
        tiles::load_once<kRight + kTile>(x + kTile * tiles_apart, tiles::kRowBytes);
        unrolled<RowTiles>([&](auto r) {
          if constexpr (kTile == 0) tiles::load<kLeft + r>(panel + r * kSide, tiles::kRowBytes);
          tiles::multiply_bf16<kSums + 2 * kTile + r, kLeft + r, kRight + kTile>();
        });
        fetch(of_inputs, kTile * tiles_apart + step * tiles::kBytes);
      });
      fetch(of_weights, step * kCacheLine);
    }
    fetch(of_weights, length * kCacheLine - 1);  // a checkpoint's rows seldom start with a cache line
    for_each_tile([&](auto sum, float* place) { tiles::store<sum>(place, 4 * stride); });
    if (first_step + length < steps) return;
    for_each_tile([&](auto, float* place) { transpose_tile(place, stride, place, stride); });
  }
};

}  // namespace kvpass::KVPASS_VARIANT
