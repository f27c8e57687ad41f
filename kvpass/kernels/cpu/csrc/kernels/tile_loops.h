// What the kernels on AMX's tiles share. An instruction names its tiles, so loops over them are unrolled.
#pragma once

#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

using tiles::kLeft, tiles::kRight, tiles::kSide, tiles::kSums;
static_assert(kSide == kLanes);

// The bf16 values in a tile's row.
constexpr Index kTileDepth = 2 * kSide;

// Gives a thread back the configuration that it had. oneDNN's callers load theirs only when they change
// kernels, and then count on finding it.
class TileScope {
 public:
  TileScope() { tiles::store_config(before_); }
  ~TileScope() { before_.palette ? tiles::load_config(before_) : tiles::release(); }

 private:
  tiles::Config before_;
};

inline void configure_tiles(Index rows, Index depth, Index columns) {
  tiles::load_config(tiles::config_for(rows, depth, columns));
}

// Calls body(Count<0>{}) to body(Count<Size - 1>{}).
template <int Size, class Body>
KVPASS_INLINE void unrolled(Body body) {
  if constexpr (Size > 1) unrolled<Size - 1>(body);
  body(Count<Size - 1>{});
}

// Calls body(step, step % 2). Tiles are not renamed, so a load overlaps a product only in another register.
template <class Body>
KVPASS_INLINE void in_turns(Index steps, Body body) {
  for (Index step = 0; step < steps; step += 2) {
    body(step, Count<0>{});
    if (step + 1 < steps) body(step + 1, Count<1>{});
  }
}

// Adds the products of one left tile with `Tiles` right ones, `apart` bytes from each other, to as many sums.
template <int Tiles, int Turn>
KVPASS_INLINE void multiply_across(const void* left, Index left_stride, const void* right, Index right_stride,
                                   Index apart) {
  tiles::load<kLeft + Turn>(left, left_stride);
  unrolled<Tiles>([&](auto t) {
    constexpr int kRegister = kRight + (Turn * Tiles + t) % 2;
    tiles::load<kRegister>(static_cast<const char*>(right) + t * apart, right_stride);
    tiles::multiply_bf16<kSums + t, kLeft + Turn, kRegister>();
  });
}

}  // namespace kvpass::KVPASS_VARIANT
