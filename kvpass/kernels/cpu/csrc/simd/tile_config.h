// The shapes of AMX's eight tile registers, as LDTILECFG reads them.
#pragma once

#include <cstdint>

namespace kvpass::tiles {

// A tile has up to 16 rows of up to 16 words. A word is a sum, two bf16 values or four bytes.
constexpr int kSide = 16, kRowBytes = 4 * kSide, kBytes = kSide * kRowBytes;

// In sums += left * right, a word of `left` meets the same values of a column of `right`.
// The first of the four registers for sums, and of the two for each factor:
constexpr int kSums = 0, kLeft = 4, kRight = 6, kRegisters = 8;

struct alignas(64) Config {
  std::uint8_t palette;  // 0 while a thread does not use the tiles
  std::uint8_t start_row;
  std::uint8_t reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};
static_assert(sizeof(Config) == 64);

// For products of [rows][depth] by [depth][columns] words. It is static, so that no copy which was compiled
// for one instruction set is linked into the code for another.
static constexpr Config config_for(int rows, int depth, int columns) {
  Config config{};
  config.palette = 1;
  for (int tile = 0; tile < kRegisters; ++tile) {
    config.rows[tile] = tile < kRight ? rows : depth;
    config.row_bytes[tile] = 4 * (tile >= kLeft && tile < kRight ? depth : columns);
  }
  return config;
}

}  // namespace kvpass::tiles
