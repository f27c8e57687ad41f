#include "packing.h"

#include "require.h"

namespace kvpass {
namespace {

Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

Packing::Packing(Index columns_, Index bits_, Index group_, Index zero_, const std::vector<Index>& levels_,
                 Index step_bits_, Offsets offsets_, bool wide_, bool rotated_, bool reordered_, bool powers_,
                 bool float_steps_)
    : columns(columns_),
      bits(bits_),
      group(group_),
      zero(zero_),
      step_bits(step_bits_),
      offsets(offsets_),
      has_levels(!levels_.empty()),
      wide(wide_),
      rotated(rotated_),
      reordered(reordered_),
      powers(powers_),
      float_steps(float_steps_) {
  require(columns > 0 && columns <= kMaxSize / kSlab, "a packed matrix has no columns, or too many");
  require((bits >= 2 && bits <= 6) || bits == 8, "codes have 2 to 6 bits, or 8");
  require(group >= kChunk / 2 && kSlab % group == 0, "a group is 16, 32, 64, 128 or 256 inputs");
  require(group >= kChunk || bits < 4 || bits == 6 || has_levels, "no kernel has these bits in these groups");
  require(zero >= 0 && zero <= 255, "the zero level is out of range");
  require(step_bits == 0 || step_bits == 8 || (step_bits == 4 && offsets == Offsets::minimum),
          "steps are bytes, or with minimums halves of a byte");
  require(!has_levels || (bits == 4 && levels_.size() == 16), "only 4-bit codes have levels, and then 16");
  require(!rotated || (!reordered && (bits > 4 || has_levels)), "this format cannot be rotated");
  require(!powers || (!wide && !step_bits && offsets == Offsets::none), "powers of two stand alone");
  require(!float_steps || step_bits == 8, "steps that are floats are bytes");
  largest = has_levels ? 0 : (1 << bits) - 1;
  for (std::size_t i = 0; i < levels_.size(); ++i) {
    require(levels_[i] >= 0 && levels_[i] <= 255, "a level is out of range");
    levels[i] = levels_[i];
    if (levels[i] > largest) largest = levels[i];
  }

  require(group >= kChunk || largest < 128, "no kernel has these levels in these groups");

  const Index unit = rotated ? kRotation : kChunk, groups = kSlab / group;
  span = bits < 4 ? kChunk / 2 : group < unit ? group : unit;
  padded_columns = round_up(columns, unit);

  const bool has_minimums = offsets == Offsets::minimum;
  const bool has_offset_steps = offsets == Offsets::zero_point || (has_minimums && step_bits == 8);
  minimums_at = (step_bits ? 1 : groups) * kPanel * (powers ? 1 : wide ? 4 : 2);
  steps_at = minimums_at * (has_minimums ? 2 : 1);
  offset_steps_at = steps_at + (step_bits ? groups * kPanel : 0);
  codes_at = round_up(offset_steps_at + (has_offset_steps ? groups * kPanel : 0), kWordsBytes / 2);
  slab_bytes = codes_at + kSlab / kChunk * bits * kWordsBytes;
  panel_bytes = round_up(columns, kSlab) / kSlab * codes_at + padded_columns / kChunk * bits * kWordsBytes;
  order_at = rotated ? 2 * padded_columns : 0;
  panels_at = order_at + (reordered ? 4 * padded_columns : 0);
}

}  // namespace kvpass
