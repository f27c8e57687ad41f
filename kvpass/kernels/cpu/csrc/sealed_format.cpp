#include "sealed_format.h"

#include <algorithm>
#include <utility>

namespace kvpass {

namespace {

Index count_refined(Index bits, Index size) {
  return bits == 4 ? size * 3 / 64 * 2 : bits == 3 ? size * 5 / 64 : bits == 2 ? size / 4 : 0;
}

}  // namespace

SealedFormat::SealedFormat(Index bits, Index key_size, Index value_size)
    : refined(count_refined(bits, std::min(key_size, kRefinable))),
      key_rows(bits == 4 ? (key_size + refined + 1) / 2 * 2 : key_size + refined),
      finer_steps(bits == 2   ? 3
                  : bits == 3 ? 1
                              : 2),
      spares_sinks(bits < 4),
      middle(((1 << bits) - 1) / 2.0f),
      refinement(1 << bits) {
  Index end = 0;
  const auto field = [&](Index bytes) { return std::exchange(end, end + bytes); };
  centres[0] = field(2 * key_size);
  centres[1] = field(2 * value_size);
  steps[0] = field(key_size);
  steps[1] = field(value_size);
  base[0] = field(1);
  base[1] = field(1);
  refined_channels = field(refined);
  codes[0] = field((key_rows * bits + 7) / 8 * kBlockSize);
  codes[1] = field(value_size * kBlockSize * bits / 8);
  record_bytes = (end + 1) / 2 * 2;
}

}  // namespace kvpass
