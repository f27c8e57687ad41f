// The products of a linear with bf16 weights on AMX's tiles: how its work is cut, and the room that it takes.
#pragma once

#include "linear.h"
#include "tile_matmul.h"

namespace kvpass::KVPASS_VARIANT {

class TileProducts {
  // A task's sums and two slabs of its inputs stay in the L2 cache. For each 1,024 operations, the most that
  // a core does in a cycle, it then reads 4 bytes of weights and under 3 of inputs from further away.
  static constexpr Index kMostTokens = 256, kMostRows = 384;
  // An odd number of rows in each run keeps the streams out of each other's cache sets.
  static constexpr Index kMostStreamedRows = kStreamedRows - kSide;
  static_assert(kMostTokens >= kBatchTokens, "an expert's group is one batch");

  const Linear& op_;
  TileMatmul matmul_;
  float* by_row_ = nullptr;
  TileMatmul::Row* panel_ = nullptr;

 public:
  static constexpr Index kFewestRows = 2 * TileMatmul::kPanelRows, kRowUnit = TileMatmul::kPanelRows;
  static constexpr Index kInputPadding = 2;
  const bool is_streamed = matmul_.tokens <= TileMatmul::kFewTokens;
  const Index batch = round_up(ceil_div(matmul_.tokens, ceil_div(matmul_.tokens, kMostTokens)),
                               is_streamed ? kSide : 2 * kSide);
  const Index pieces = matmul_.token_tiles;
  const Index most_rows = is_streamed ? kMostStreamedRows : kMostRows;
  const Index stride = is_streamed ? most_rows : most_rows + kLanes;  // an odd number of cache lines

  TileProducts(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op), matmul_{op.weights[0].width, tokens} {
    matmul_.inputs = shared.take<float>(matmul_.input_words());
    if (is_streamed) {
      by_row_ = own.take<float>(matmul_.by_row_words(most_rows));
    } else {
      panel_ = own.take<TileMatmul::Row>(TileMatmul::kPanelRows * TileMatmul::kPanelSteps);
    }
  }

  [[gnu::noinline]] void prepare(Index piece, const Group& group) const {
    matmul_.pack_inputs(piece, [&](Index token) { return group.in(op_.x, matmul_.width, token); });
  }

  ReadAhead streams_of(Index weight, const Task& task) const {
    return TileMatmul::streams_of(op_.weights[weight], task.first, task.count);
  }

  const float* multiply(Index weight, const Task& task, float* sums) const {
    if (is_streamed) {
      matmul_.few_tokens(op_.weights[weight], task.first, task.count, sums, stride, by_row_);
    } else {
      matmul_.batch(task.first_token, task.tokens)
          .many_tokens(op_.weights[weight], task.first, task.count, sums, stride, panel_);
    }
    return sums;
  }
};

}  // namespace kvpass::KVPASS_VARIANT
