#include "team.h"

#include <chrono>
#include <thread>

#include "require.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvpass {
namespace {

constexpr int kMaxThreads = 4096;
// After about this long a late thread is more likely waiting for a core than working.
constexpr int kSpinsBeforeYield = 2000;

#ifdef __x86_64__
void relax() { _mm_pause(); }

// Threads inherit different rounding and denormal modes, and results must not depend on the thread.
class FixedFloatMode {
 public:
  FixedFloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FixedFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};
#else
void relax() {}
struct FixedFloatMode {};
#endif

}  // namespace

void Team::check_size(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count must lie between 1 and 4096");
}

void Team::run([[maybe_unused]] int threads, const std::function<void(Team&, int)>& body) {
  Team team;
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  {
    // The runtime may grant fewer threads than asked for.
#pragma omp single
    team.size = omp_get_num_threads();
    [[maybe_unused]] FixedFloatMode mode;
    body(team, omp_get_thread_num());
  }
#else
  [[maybe_unused]] FixedFloatMode mode;
  body(team, 0);
#endif
}

Index Team::next_task() { return size + claimed_.fetch_add(1, std::memory_order_relaxed); }

void Team::barrier() {
  const unsigned generation = generation_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    claimed_.store(0, std::memory_order_relaxed);
    generation_.store(generation + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; generation_.load(std::memory_order_acquire) == generation;) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

void Latch::open() {
  std::lock_guard lock(mutex_);
  is_open_ = true;
  opened_.notify_all();
}

void Latch::wait(int threads) {
  Team::check_size(threads);
  Team::run(threads, [&](Team&, int) {
    std::unique_lock lock(mutex_);
    opened_.wait_for(lock, std::chrono::milliseconds(100), [&] { return is_open_; });
  });
}

}  // namespace kvpass
