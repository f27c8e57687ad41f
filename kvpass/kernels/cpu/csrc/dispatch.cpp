// Picks kernels at run time. This file is compiled for the baseline instruction set.
#include "require.h"
#include "variant.h"

namespace kvpass {

// clang-format off
namespace generic { extern const Variant variant; }
namespace avx2 { extern const Variant variant; }
namespace avx512 { extern const Variant variant; }
namespace avx512_vnni { extern const Variant variant; }
namespace avx512_bf16 { extern const Variant variant; }
// clang-format on

namespace {

std::vector<std::pair<std::string, const Variant*>> runnable() {
  std::vector<std::pair<std::string, const Variant*>> found;
#ifdef KVPASS_X86
  // These builtins also check that the operating system saves the wide registers.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef KVPASS_EMULATE_AVX512
  const bool has_avx512 = has_avx2, has_bf16 = has_avx2;
#else
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
#endif
  if (has_bf16) found.emplace_back("avx512_bf16", &avx512_bf16::variant);
#ifndef KVPASS_EMULATE_AVX512
  if (has_vnni) found.emplace_back("avx512_vnni", &avx512_vnni::variant);
#endif
  if (has_avx512) found.emplace_back("avx512", &avx512::variant);
  if (has_avx2) found.emplace_back("avx2", &avx2::variant);
#endif
  found.emplace_back("generic", &generic::variant);
  return found;
}

}  // namespace

std::vector<std::string> supported_variants() {
  std::vector<std::string> names;
  for (const auto& entry : runnable()) names.push_back(entry.first);
  return names;
}

const Variant& find_variant(const std::string& name) {
  for (const auto& entry : runnable()) {
    if (entry.first == name) return *entry.second;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

}  // namespace kvpass
