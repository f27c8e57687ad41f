#include "team.h"

#include <thread>

#include "openmp.h"
#include "require.h"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace kvpass {
namespace {

constexpr int kMaxThreads = 4096;
// After about this long a late thread is more likely waiting for a core than working.
constexpr int kSpinsBeforeYield = 2000;

// Threads inherit different rounding and denormal modes, and results must not depend on the thread. So
// under a FixedFloatMode each rounds to nearest, and flushes denormals to zero.
#if defined(__x86_64__)
void relax() { _mm_pause(); }

class FixedFloatMode {
 public:
  FixedFloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FixedFloatMode() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
};
#elif defined(__aarch64__)
// Most cores take `yield` as a no-op, and the spins would be over at once.
void relax() { asm volatile("isb"); }

class FixedFloatMode {
 public:
  FixedFloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    set(kFlushToZero);
  }
  ~FixedFloatMode() { set(saved_); }

 private:
  static constexpr std::uint64_t kFlushToZero = 1 << 24;
  static void set(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

  std::uint64_t saved_;
};
#else
void relax() {}
struct FixedFloatMode {};
#endif

template <class Condition>
void spin_until(Condition is_met) {
  for (int spins = 0; !is_met();) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
      relax();
    } else {
      std::this_thread::yield();
    }
  }
}

// Fewer threads may be granted than were asked for, so none starts until the first has told the size.
struct Region {
  TeamBody body;
  Team team{};
  std::atomic<bool> is_sized{false};

  void lead(int size) {
    team.size = size;
    is_sized.store(true, std::memory_order_release);
    follow(0);
  }

  void follow(int thread) noexcept {
    spin_until([&] { return is_sized.load(std::memory_order_acquire); });
    [[maybe_unused]] FixedFloatMode mode;
    body.call(body.closure, team, thread);
  }
};

void enter_from_openmp(void* argument) {
  Region& region = *static_cast<Region*>(argument);
  const OpenMP& runtime = *OpenMP::of_torch();
  const int thread = runtime.thread_number();
  thread == 0 ? region.lead(runtime.thread_count()) : region.follow(thread);
}

void run_on_new_threads(Region& region, int threads) {
  std::vector<std::thread> others;
  try {
    for (int thread = 1; thread < threads; ++thread) others.emplace_back(&Region::follow, &region, thread);
  } catch (const std::exception&) {
    // The system has no more threads to give, and the result is the same with fewer.
  }
  region.lead(others.size() + 1);
  for (std::thread& other : others) other.join();
}

}  // namespace

void Team::check_size(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "the thread count must lie between 1 and 4096");
}

void Team::start(int threads, TeamBody body) {
  Region region{body};
  if (const OpenMP* runtime = OpenMP::of_torch()) {
    runtime->parallel(enter_from_openmp, &region, threads, 0);
  } else {
    run_on_new_threads(region, threads);
  }
}

void Team::end_idle_threads() {
  constexpr int kKeepSettings = 1;  // omp_pause_soft
  if (const OpenMP* runtime = OpenMP::of_torch(); runtime && runtime->pause) runtime->pause(kKeepSettings);
}

Index Team::next_task() { return size + claimed_.fetch_add(1, std::memory_order_relaxed); }

void Team::barrier(ReadAhead& ahead) {
  const unsigned generation = generation_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == size - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    claimed_.store(0, std::memory_order_relaxed);
    generation_.store(generation + 1, std::memory_order_release);
    return;
  }
  const auto has_passed = [&] { return generation_.load(std::memory_order_acquire) != generation; };
  for (; ahead.fetched < ahead.bytes && !has_passed(); ahead.fetched += 64) {
    for (auto stream : ahead.streams)
      __builtin_prefetch(reinterpret_cast<void*>(stream + ahead.fetched), 0, 2);
  }
  spin_until(has_passed);
}

}  // namespace kvpass
