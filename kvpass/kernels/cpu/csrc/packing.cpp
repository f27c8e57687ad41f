#include "packing.h"

#include "require.h"

namespace kvpass {
namespace {

constexpr Index kMaxOrders = 1 << 15;

Index round_up(Index size, Index unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

void Packing::lay_out(const std::vector<Index>& given) {
  has_levels = !given.empty();
  code_bits = index_bits ? 4 : bits;
  require(columns > 0 && columns <= kMaxSize / kSlab, "a packed matrix has no columns, or too many");
  require((code_bits >= 2 && code_bits <= 6) || code_bits == 8, "codes have 2 to 6 bits, or 8");
  require(group >= kChunk / 2 && kSlab % group == 0, "a group is 16, 32, 64, 128 or 256 inputs");
  require(zero >= 0 && zero <= 255, "the zero level is out of range");
  require(step_bits == 0 || step_bits == 8 || (step_bits == 4 && (index_bits || offsets == Offsets::minimum)),
          "steps are bytes, or with minimums or a grid halves of a byte");
  require(!has_levels || (code_bits == 4 && given.size() == 16), "only 4-bit codes have levels, and then 16");
  require(!rotated || (!reordered && (bits > 4 || has_levels) && !index_bits && !float_codes),
          "this format cannot be rotated");
  require(!powers || (!wide && !step_bits && offsets == Offsets::none), "powers of two stand alone");
  require(!float_steps || step_bits == 8, "steps that are floats are bytes");
  require(!float_codes || (bits == 8 && zero == 0 && offsets == Offsets::none && !reordered),
          "codes that are floats are bytes, in order and without offsets");
  require(!index_bits || (bits >= 1 && bits <= 3), "a grid takes 1 to 3 bits");
  require(!index_bits || index_bits == 8 || index_bits == 9 || index_bits == 10 || index_bits == 12,
          "a grid's indices have 8, 9, 10 or 12 bits");
  require(!index_bits || (step_bits == 4 && offsets == Offsets::none && group < kSlab),
          "a grid has pairs of steps, and no offsets");
  require(orders == 0 || (reordered && orders > 0 && orders <= kMaxOrders), "there are too many orders");
  largest = has_levels ? 0 : (1 << code_bits) - 1;
  for (std::size_t i = 0; i < given.size(); ++i) {
    require(given[i] >= 0 && given[i] <= 255, "a level is out of range");
    levels[i] = given[i];
    if (levels[i] > largest) largest = levels[i];
  }
  require(group >= kChunk || (has_levels ? largest < 128 : code_bits != 4 && code_bits != 5),
          "no kernel has these codes in these groups");

  const Index unit = rotated ? kRotation : kChunk, groups = kSlab / group;
  span = code_bits < 4 ? kChunk / 2 : group < unit ? group : unit;
  padded_columns = round_up(columns, unit);

  const bool has_minimums = offsets == Offsets::minimum;
  const bool has_offset_steps = offsets == Offsets::zero_point || (has_minimums && step_bits == 8);
  minimums_at = (step_bits ? 1 : groups) * kPanel * (powers ? 1 : wide ? 4 : 2);
  steps_at = minimums_at * (has_minimums ? 2 : 1);
  offset_steps_at = steps_at + (step_bits ? groups * kPanel / (index_bits ? 2 : 1) : 0);
  high_bits_at = offset_steps_at + (has_offset_steps ? groups * kPanel : 0);
  order_numbers_at = high_bits_at + (index_bits ? (index_bits - 8) * (bits == 3 ? 2 : 1) * kWordsBytes : 0);
  codes_at = round_up(order_numbers_at + (orders ? 2 * kPanel : 0), kWordsBytes / 2);
  slab_bytes = codes_at + kSlab / kChunk * bits * kWordsBytes;
  panel_bytes = round_up(columns, kSlab) / kSlab * codes_at + padded_columns / kChunk * bits * kWordsBytes;
  order_at = rotated ? 2 * padded_columns : index_bits ? 4 << index_bits : 0;
  panels_at = order_at + (reordered ? 4 * padded_columns * (orders ? orders : 1) : 0);
}

}  // namespace kvpass
