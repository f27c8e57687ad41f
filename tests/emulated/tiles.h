// The functions of csrc/simd/tiles.h, in software.
#pragma once

#include "../../kvpass/kernels/cpu/csrc/simd/tile_config.h"

namespace kvpass::tiles {

bool request_permission();
void load_config(const Config& config);
void store_config(Config& config);
void release();

enum class Factors { bf16, signed_bytes, unsigned_bytes };
void zero(int tile);
void load(int tile, const void* rows, std::int64_t stride);
void store(int tile, void* rows, std::int64_t stride);
void multiply(Factors factors, int sums, int left, int right);

template <int Tile>
void zero() {
  zero(Tile);
}

template <int Tile>
void load(const void* rows, std::int64_t stride) {
  load(Tile, rows, stride);
}

template <int Tile>
void load_once(const void* rows, std::int64_t stride) {
  load(Tile, rows, stride);
}

template <int Tile>
void store(void* rows, std::int64_t stride) {
  store(Tile, rows, stride);
}

template <int Sums, int Left, int Right>
void multiply_bf16() {
  multiply(Factors::bf16, Sums, Left, Right);
}

template <int Sums, int Left, int Right>
void multiply_signed() {
  multiply(Factors::signed_bytes, Sums, Left, Right);
}

template <int Sums, int Left, int Right>
void multiply_unsigned() {
  multiply(Factors::unsigned_bytes, Sums, Left, Right);
}

}  // namespace kvpass::tiles
