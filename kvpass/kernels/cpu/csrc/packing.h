// How a quantised matrix lies in memory. kvpass/kernels/packed.py writes it, and
// docs/reference/formats.md describes it.
#pragma once

#include <cstdint>
#include <vector>

namespace kvpass {

using Index = std::int64_t;

// A panel's rows lie side by side, four inputs of each in a word, so that a row is a vector's lane.
constexpr Index kPanel = 16, kWordsBytes = 4 * kPanel;
// Inputs that share a header, that share their words of codes, and that are rotated together.
constexpr Index kSlab = 256, kChunk = 32, kRotation = 64;

enum class Offsets { none, minimum, zero_point };

// weight = scale * (level of its code - zero) + offset, with a scale and an offset for each group.
struct Packing {
  // Works out the layout of the format in the first fields. Throws std::invalid_argument unless the kernels
  // can read it.
  void lay_out(const std::vector<Index>& levels);

  Index columns = 0, bits = 0, group = 0, zero = 0;
  Index step_bits = 0;  // if not 0, a group has whole multiples of its slab's scale and minimum
  Offsets offsets = Offsets::none;
  bool wide = false, rotated = false, reordered = false;
  bool powers = false;       // a scale is a byte e that stands for 2^(e - 128)
  bool float_steps = false;  // steps are E4M3 floats, not whole numbers
  bool float_codes = false;  // codes are E4M3 floats, and their own levels
  Index index_bits = 0;      // if not 0, a chunk holds indices into a grid of 4-bit codes, and maybe signs
  Index orders = 0;          // if not 0, a reordered matrix has so many, and each row names its own

  bool has_levels = false;
  std::uint8_t levels[16] = {};
  Index largest = 0;    // level
  Index code_bits = 0;  // once expanded
  Index span = 0;       // inputs that are rounded together, and whose products are summed as integers
  Index padded_columns = 0;
  // In bytes: from a slab's start, from the matrix's start, and the sizes.
  Index minimums_at = 0, steps_at = 0, offset_steps_at = 0, high_bits_at = 0, order_numbers_at = 0,
        codes_at = 0;
  Index order_at = 0, panels_at = 0;
  Index slab_bytes = 0, panel_bytes = 0;

  Index first_row = 0;  // of the rows that are in use
};

}  // namespace kvpass
