// What a kernel is run with.
#pragma once

#include "step.h"
#include "team.h"

namespace kvpass {

// Bytes of working memory that an instruction needs: for the whole team, and for each thread.
struct Scratch {
  Index shared = 0, own = 0;
};

struct Worker {
  Team& team;
  int thread;
  char* shared;
  char* own;
  ReadAhead ahead{};
};

}  // namespace kvpass
