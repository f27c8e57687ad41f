// The threads of one parallel region: they share out an instruction's tasks, then meet at a barrier.
#pragma once

#include <atomic>
#include <functional>

#include "instructions.h"

namespace kvpass {

class Team {
 public:
  // Calls body(team, thread) on up to `threads` threads of the OpenMP runtime that torch uses.
  static void run(int threads, const std::function<void(Team&, int)>& body);

  // Thread i starts on task i, and then asks here. Numbering starts afresh after each barrier.
  Index next_task();
  void barrier();

  int size = 1;

 private:
  alignas(64) std::atomic<Index> claimed_{0};
  alignas(64) std::atomic<int> arrived_{0};
  alignas(64) std::atomic<unsigned> generation_{0};
};

}  // namespace kvpass
