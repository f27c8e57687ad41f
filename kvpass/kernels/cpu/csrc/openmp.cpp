#include "openmp.h"

#include <optional>

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

namespace kvpass {
namespace {

#ifdef RTLD_NOLOAD
// Searches a library and those that it depends on.
std::optional<OpenMP> find_in(void* library) {
  const OpenMP found{reinterpret_cast<decltype(OpenMP::parallel)>(dlsym(library, "GOMP_parallel")),
                     reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num")),
                     reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_threads")),
                     reinterpret_cast<int (*)(int)>(dlsym(library, "omp_pause_resource_all"))};
  if (found.parallel && found.thread_number && found.thread_count) return found;
  return std::nullopt;
}

std::optional<OpenMP> find_under(const char* loaded_library) {
  void* library = dlopen(loaded_library, RTLD_LAZY | RTLD_NOLOAD);
  return library ? find_in(library) : std::nullopt;
}

// In the order in which the loader resolves torch's own calls.
std::optional<OpenMP> find_runtime() {
#ifdef __APPLE__
  const auto linked = find_under("@rpath/libtorch_cpu.dylib");
  return linked ? linked : find_in(RTLD_DEFAULT);
#else
  const auto global = find_in(RTLD_DEFAULT);
  return global ? global : find_under("libtorch_cpu.so");
#endif
}
#else
std::optional<OpenMP> find_runtime() { return std::nullopt; }
#endif

}  // namespace

const OpenMP* OpenMP::of_torch() {
  static const std::optional<OpenMP> runtime = find_runtime();
  return runtime ? &*runtime : nullptr;
}

}  // namespace kvpass
