// Looks rows up in a table, dense or packed. Asked for every row, it unpacks a matrix.
#pragma once

#include "packed_grids.h"
#include "rounded_inputs.h"

namespace kvpass::KVPASS_VARIANT {

// What mix_vectors<kRotation>() gives, in two rounds of eights, which fit in registers.
inline void mix_columns(Vec* values) {
  static_assert(kRotation == 8 * 8);
  for (Index first = 0; first < kRotation; first += 8) mix_vectors<8>(values + first);
  for (Index first = 0; first < 8; ++first) {
    Vec eight[8];
    KVPASS_UNROLL for (int i = 0; i < 8; ++i) eight[i] = values[first + 8 * i];
    mix_vectors<8>(eight);
    KVPASS_UNROLL for (int i = 0; i < 8; ++i) values[first + 8 * i] = eight[i];
  }
}

// values[column] holds one slab's weights for the vector of rows that starts at `first`.
inline void unpack_slab(const Operand& table, Index first, Index slab, Vec* values) {
  const Packing& packing = *table.packing;
  const char* start = slab_of(table, first / kPanel, slab);
  const Index count = inputs_in(packing, slab), lane = first % kPanel;
  const Ints levels = levels_of(packing);
  Factors factors;
  factors.read(packing, start, lane);
  ExpandedSlab expanded;
  const char* chunks =
      packing.index_bits ? expanded.expand(table, start, count / kChunk) : start + packing.codes_at;
  Ints words[kSlab / 4];
  with_codes(packing, [&](auto codes) {
    for (Index k = 0; k < count; k += 4) {
      words[k / 4] =
          codes.read(chunks + k / kChunk * codes.kBits * kWordsBytes + 4 * lane, k % kChunk / 4, levels);
    }
  });
  for (Index k = 0; k < count; k += 4) {
    const Index group = k >> __builtin_ctzll(packing.group);
    KVPASS_UNROLL for (int i = 0; i < 4; ++i) {
      const Ints level = (words[k / 4] >> 8 * i & 255) - std::int32_t(packing.zero);
      const Vec scaled = factors.scales[group] *
                         (packing.float_codes ? float8_value(level) : __builtin_convertvector(level, Vec));
      values[k + i] = packing.offsets == Offsets::none ? scaled : scaled + factors.offsets[group];
    }
  }
  for (Index k = 0; packing.rotated && k < count; k += kRotation) mix_columns(values + k);
}

inline void write_lane(const Operand& table, const Vec* values, Index row, Index slab, float* out) {
  const Packing& packing = *table.packing;
  const Index lane = row % kLanes, order = order_of(table, row);
  const Index start = slab * kSlab, count = lesser(kSlab, packing.columns - start);
  for (Index k = 0; k < count; k += kLanes) {
    Vec y;
    KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) y[i] = values[k + i][lane];
    if (packing.rotated) y *= input_factors(table, start + k);
    if (!packing.reordered) store(out + start + k, y, count - k);
    for (Index i = 0; packing.reordered && i < lesser(kLanes, count - k); ++i) {
      const Index input = load_as<std::uint32_t>(inputs_of(table, order) + 4 * (start + k + i));
      out[lesser(input, packing.columns - 1)] = y[i];
    }
  }
}

// Neighbouring rows are unpacked together, so a run of them shares that work.
inline void unpack_rows(const Embedding& op, const Index* indices, Index begin, Index end) {
  const Packing& packing = *op.table.packing;
  Vec values[kSlab];
  for (Index slab = 0; slab * kSlab < packing.columns; ++slab) {
    for (Index i = begin, unpacked = -1; i < end; ++i) {
      const Index index = packing.first_row + indices[i], first = index / kLanes * kLanes;
      if (first != unpacked) unpack_slab(op.table, unpacked = first, slab, values);
      write_lane(op.table, values, index, slab, row(op.out, i));
    }
  }
}

inline void run(const Embedding& op, const Step& step, Index rows, Worker& worker) {
  const Index* indices = op.by_position ? step.table_rows.data() : step.token_ids.data();
  if (op.table.packing) {
    return for_each_task(worker, ceil_div(rows, kPanel), [&](Index task) {
      unpack_rows(op, indices, task * kPanel, lesser(rows, (task + 1) * kPanel));
    });
  }
  with_type(op.table.dtype, [&](auto type) {
    for_each_row(worker, rows, [&](Index i) {
      convert_row(row<decltype(type)>(op.table, indices[i]), row(op.out, i), op.out.width);
    });
  });
}

}  // namespace kvpass::KVPASS_VARIANT
