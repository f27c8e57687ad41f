// AMX's instructions. tests/emulated/tiles.h has the same functions in software.
//
// They are in assembly, as GCC's intrinsics do not say what memory they read: it then drops the stores to a
// configuration, and may move those to a buffer past the load of a tile.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include "tile_config.h"

namespace kvpass::tiles {

// Linux kills a process that uses the tiles without having asked. Sets errno if it refuses.
static inline bool request_permission() {
  constexpr int kRequest = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequest, kTileData) == 0;
}

// Zeroes all tiles too.
static inline void load_config(const Config& config) { asm volatile("ldtilecfg %0" : : "m"(config)); }
static inline void store_config(Config& config) { asm volatile("sttilecfg %0" : "=m"(config)); }
static inline void release() { asm volatile("tilerelease"); }

template <int Tile>
static inline void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// `stride` is the bytes from one row to the next.
template <int Tile>
static inline void load(const void* rows, std::int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

// For rows that should not push others out of the L1 cache.
template <int Tile>
static inline void load_once(const void* rows, std::int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
static inline void store(void* rows, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(Tile) : "memory");
}

// A sum gains (its products of first values) + (those of second values). Each is a chain of fp32 FMAs from
// zero. So a sum depends on its own row and column alone, and not on the tile's shape.
template <int Sums, int Left, int Right>
static inline void multiply_bf16() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

// Signed bytes on both sides.
template <int Sums, int Left, int Right>
static inline void multiply_signed() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

// Signed bytes on the left, and unsigned ones on the right.
template <int Sums, int Left, int Right>
static inline void multiply_unsigned() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace kvpass::tiles
