// Between two regions OpenMP's threads spin for milliseconds. On this they sleep, and leave the cores to
// others.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "team.h"

namespace kvpass {

class Latch {
 public:
  void open() {
    std::lock_guard lock(mutex_);
    is_open_ = true;
    opened_.notify_all();
  }

  // For at most a tenth of a second, so that the caller can attend to signals.
  void wait(int threads) {
    Team::check_size(threads);
    Team::run(threads, [&](Team&, int) {
      std::unique_lock lock(mutex_);
      opened_.wait_for(lock, std::chrono::milliseconds(100), [&] { return is_open_; });
    });
  }

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  bool is_open_ = false;
};

}  // namespace kvpass
