#include "sealed_format.h"

#include <algorithm>
#include <utility>

namespace kvpass {

SealedFormat::SealedFormat(Index bits, Index key_size, Index value_size)
    : refined(bits == 4 ? std::min(key_size, kRefinable) * 3 / 64 * 2 : 0),
      key_rows(bits == 4 ? (key_size + refined + 1) / 2 * 2 : key_size) {
  Index end = 0;
  const auto field = [&](Index bytes) { return std::exchange(end, end + bytes); };
  centres[0] = field(2 * key_size);
  centres[1] = field(2 * value_size);
  steps[0] = field(key_size);
  steps[1] = field(value_size);
  base[0] = field(1);
  base[1] = field(1);
  refined_channels = field(refined);
  codes[0] = field(key_rows * kBlockSize * bits / 8);
  codes[1] = field(value_size * kBlockSize * bits / 8);
  record_bytes = (end + 1) / 2 * 2;
}

}  // namespace kvpass
