// The threads of one parallel region: they share out an instruction's tasks, then meet at a barrier.
#pragma once

#include <atomic>

#include "read_ahead.h"

namespace kvpass {

class Team;

// Not a std::function, whose header is slow to compile, as every variant includes this one.
struct TeamBody {
  const void* closure;
  void (*call)(const void* closure, Team&, int thread);
};

class Team {
 public:
  static void check_size(int threads);
  // Calls body(team, thread) on up to `threads` threads: those of torch's OpenMP runtime, or else new ones.
  template <class Body>
  static void run(int threads, const Body& body) {
    start(threads, {&body, [](const void* it, Team& team, int thread) {
                      (*static_cast<const Body*>(it))(team, thread);
                    }});
  }
  // Before a fork, whose child would wait for them for ever. The next region starts new ones.
  static void end_idle_threads();

  // Thread i starts on task i, and then asks here. Numbering starts afresh after each barrier.
  Index next_task();
  void barrier(ReadAhead& ahead);

  int size = 1;

 private:
  static void start(int threads, TeamBody body);

  alignas(64) std::atomic<Index> claimed_{0};
  alignas(64) std::atomic<int> arrived_{0};
  alignas(64) std::atomic<unsigned> generation_{0};
};

}  // namespace kvpass
