// What the system gives the kernels' threads to run on.
#pragma once

namespace kvpass {

// The CPUs in the affinity mask.
int allowed_cpus();

// How long a team's threads have been ready to run but had no core, summed, since each was last asked.
// It is zero where the system does not tell.
double seconds_without_a_core(int threads);

// The size of the calling thread's next teams, torch's included.
void set_openmp_threads(int threads);

}  // namespace kvpass
