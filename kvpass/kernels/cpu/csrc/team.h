// The threads of one parallel region: they share out an instruction's tasks, then meet at a barrier.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "read_ahead.h"

namespace kvpass {

class Team {
 public:
  static void check_size(int threads);
  // Calls body(team, thread) on up to `threads` threads: those of torch's OpenMP runtime, or else new ones.
  static void run(int threads, const std::function<void(Team&, int)>& body);
  // Before a fork, whose child would wait for them for ever. The next region starts new ones.
  static void end_idle_threads();

  // Thread i starts on task i, and then asks here. Numbering starts afresh after each barrier.
  Index next_task();
  void barrier(ReadAhead& ahead);

  int size = 1;

 private:
  alignas(64) std::atomic<Index> claimed_{0};
  alignas(64) std::atomic<int> arrived_{0};
  alignas(64) std::atomic<unsigned> generation_{0};
};

// Between two regions OpenMP's threads spin for milliseconds. On this they sleep, and leave the cores to
// others.
class Latch {
 public:
  void open();
  // For at most a tenth of a second, so that the caller can attend to signals.
  void wait(int threads);

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool is_open_ = false;
};

}  // namespace kvpass
