// Expands the slab of a matrix that has a grid to the 4-bit codes that it stands for.
#pragma once

#include "packed_weights.h"

namespace kvpass::KVPASS_VARIANT {

struct ExpandedSlab {
  static constexpr Index kChunkWords = kChunk / 8, kWords = kSlab / 8;

  // Indices first, and then the grid's entries. An entry of four codes fills half of a word.
  alignas(kCacheLine) std::uint32_t words[2 * kWords][kPanel];

  // Returns the codes. Each step goes through the whole slab, so that no load waits for a smaller store.
  [[gnu::noinline]] const char* expand(const Operand& matrix, const char* slab, Index chunks) {
    const Packing& packing = *matrix.packing;
    const Index runs = packing.bits == 3 ? 2 : 1, width = packing.index_bits - 8;
    const auto run_at = [&](Index chunk, Index run, Index lane) {
      return load_as<Bits>(slab + packing.codes_at + (chunk * packing.bits + run) * kWordsBytes + 4 * lane);
    };
    for (Index chunk = 0, bit = 0; chunk < chunks; ++chunk) {
      for (Index run = 0; run < runs; ++run, bit += kChunkWords * width) {
        for (Index lane = 0; lane < kPanel; lane += kLanes) {
          Bits low = run_at(chunk, run, lane), high{};
          if (width)
            high = load_as<Bits>(slab + packing.high_bits_at + bit / 32 * kWordsBytes + 4 * lane) >> bit % 32;
          KVPASS_UNROLL for (int i = 0; i < kChunkWords; ++i, low >>= 8, high >>= width) {
            at(run * kWords + chunk * kChunkWords + i, lane) = (low & 255) | (high & ((1u << width) - 1))
                                                                                 << 8;
          }
        }
      }
    }
    const std::uint32_t* grid = static_cast<const std::uint32_t*>(matrix.data);
    for (Index word = 0; word < chunks * kChunkWords; ++word) {
      std::uint32_t *own = words[word], *second = words[kWords + word];
      if (runs == 1) {
        KVPASS_UNROLL for (int row = 0; row < kPanel; ++row) own[row] = scalar(grid[own[row]]);
      } else {
        KVPASS_UNROLL for (int row = 0; row < kPanel; ++row) own[row] =
            scalar(grid[own[row]] + 16 * grid[second[row]]);
      }
    }
    for (Index chunk = 0; packing.bits > 1 && chunk < chunks; ++chunk) {
      for (Index lane = 0; lane < kPanel; lane += kLanes) {
        const Bits signs = run_at(chunk, runs, lane);
        KVPASS_UNROLL for (int i = 0; i < kChunkWords; ++i) at(chunk * kChunkWords + i, lane) |=
            signs << (3 - i) & 0x88888888;
      }
    }
    return reinterpret_cast<const char*>(words);
  }

 private:
  KVPASS_INLINE Bits& at(Index word, Index lane) { return *reinterpret_cast<Bits*>(words[word] + lane); }

  // Keeps the compiler from gathering, which most CPUs do more slowly.
  static KVPASS_INLINE std::uint32_t scalar(std::uint32_t x) {
    asm("" : "+r"(x));
    return x;
  }
};

}  // namespace kvpass::KVPASS_VARIANT
