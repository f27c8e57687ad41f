#include "cores.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "openmp.h"
#include "team.h"

namespace kvpass {
namespace {

// Unlike a lack of CPU time, this counts neither sleep nor what a hypervisor takes.
long long nanoseconds_in_run_queue() {
  long long waited = 0;
  if (std::FILE* file = std::fopen("/proc/thread-self/schedstat", "re")) {
    if (std::fscanf(file, "%*s %lld", &waited) != 1) waited = 0;
    std::fclose(file);
  }
  return waited;
}

// Since the thread last asked. If not, it has not waited, and the far slower file can be spared.
bool has_left_its_core() {
#ifdef RUSAGE_THREAD
  thread_local long before = -1;
  if (rusage usage; getrusage(RUSAGE_THREAD, &usage) == 0)
    return std::exchange(before, usage.ru_nvcsw + usage.ru_nivcsw) != usage.ru_nvcsw + usage.ru_nivcsw;
#endif
  return true;
}

}  // namespace

int allowed_cpus() {
  // With OMP_PROC_BIND the calling thread's own mask has one CPU, and only the runtime knows the others.
  if (const OpenMP* runtime = OpenMP::of_torch()) return std::max(1, runtime->processors());
#ifdef CPU_COUNT
  if (cpu_set_t mask; sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

double seconds_without_a_core(int threads) {
  Team::check_size(threads);
  std::atomic<long long> total{0};
  Team::run(threads, [&](Team&, int) {
    if (!has_left_its_core()) return;
    thread_local long long before = 0;
    const long long now = nanoseconds_in_run_queue();
    total += std::max(0LL, now - before);  // a fork's child counts from zero again
    before = now;
  });
  return 1e-9 * total;
}

void set_openmp_threads(int threads) {
  Team::check_size(threads);
  if (const OpenMP* runtime = OpenMP::of_torch()) runtime->set_threads(threads);
}

}  // namespace kvpass
