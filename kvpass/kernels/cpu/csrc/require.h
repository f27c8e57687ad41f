#pragma once

#include <stdexcept>

namespace kvpass {

// The largest size or index that native code accepts, so that no product of two can overflow.
constexpr long long kMaxSize = (1LL << 31) - 1;

inline void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

}  // namespace kvpass
