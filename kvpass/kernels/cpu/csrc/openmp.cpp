#include "openmp.h"

#include <optional>

#if __has_include(<dlfcn.h>)
#include <dlfcn.h>
#endif

namespace kvpass {
namespace {

#ifdef RTLD_NOLOAD
template <class Function>
bool look_up(Function& function, void* library, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

// Searches a library and those that it depends on.
std::optional<OpenMP> find_in(void* library) {
  OpenMP found{};
  look_up(found.pause, library, "omp_pause_resource_all");
  const bool is_whole = look_up(found.parallel, library, "GOMP_parallel") &&
                        look_up(found.thread_number, library, "omp_get_thread_num") &&
                        look_up(found.thread_count, library, "omp_get_num_threads") &&
                        look_up(found.set_threads, library, "omp_set_num_threads") &&
                        look_up(found.processors, library, "omp_get_num_procs");
  return is_whole ? std::optional(found) : std::nullopt;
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
