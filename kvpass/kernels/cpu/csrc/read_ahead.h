// The weights that a thread will read next. It fetches them while it waits for the others, so that
// memory keeps streaming through the small ops between two linears.
#pragma once

#include "operand.h"

namespace kvpass {

struct ReadAhead {
  static constexpr int kStreams = 4;
  static constexpr Index kMostBytes = 64 << 10;  // together they stay in the L2 cache

  std::uintptr_t streams[kStreams] = {};  // only hints, so they need not be valid
  Index fetched = 0, bytes = 0;           // of each
};

// Whether this CPU streams fastest by fetching straight into its L1 cache. Others keep too few reads in
// flight there, and fetch into the L2 cache first.
extern const bool streams_into_l1;
constexpr Index kStraightLeadBytes = 1280;

}  // namespace kvpass
