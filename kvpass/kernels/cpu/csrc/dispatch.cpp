// Picks kernels at run time. This file is compiled for the baseline instruction set.
#include "require.h"
#include "variant.h"

#if defined(KVPASS_ARM) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(KVPASS_ARM) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(KVPASS_X86)
#include <cpuid.h>
#endif

namespace kvpass {

// clang-format off
namespace generic { extern const Variant variant; }
namespace avx2 { extern const Variant variant; }
namespace avx512 { extern const Variant variant; }
namespace avx512_vnni { extern const Variant variant; }
namespace avx512_bf16 { extern const Variant variant; }
namespace neon { extern const Variant variant; }
namespace neon_dot { extern const Variant variant; }
namespace neon_bf16 { extern const Variant variant; }
// clang-format on

namespace {

#ifdef KVPASS_ARM
struct ArmExtensions {
  bool dot, bf16;
};

ArmExtensions arm_extensions() {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  return {has("hw.optional.arm.FEAT_DotProd"), has("hw.optional.arm.FEAT_BF16")};
#elif defined(__linux__)
  // HWCAP_ASIMDDP and HWCAP2_BF16, which older C libraries do not name.
  constexpr unsigned long kDot = 1ul << 20, kBF16 = 1ul << 14;
  return {(getauxval(AT_HWCAP) & kDot) != 0, (getauxval(AT_HWCAP2) & kBF16) != 0};
#else
  return {false, false};
#endif
}
#endif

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
#ifdef KVPASS_ARM
  const ArmExtensions has = arm_extensions();
  if (has.dot && has.bf16) found.emplace_back("neon_bf16", &neon_bf16::variant);
  if (has.dot) found.emplace_back("neon_dot", &neon_dot::variant);
  found.emplace_back("neon", &neon::variant);
#endif
  found.emplace_back("generic", &generic::variant);
  return found;
}

bool is_zen5_or_later() {
#ifdef KVPASS_X86
  unsigned version, b, c, d;
  if (!__get_cpuid(0, &version, &b, &c, &d) || b != signature_AMD_ebx) return false;
  return __get_cpuid(1, &version, &b, &c, &d) && (version >> 8 & 15) + (version >> 20 & 255) >= 0x1a;
#else
  return false;
#endif
}

}  // namespace

const bool streams_into_l1 = is_zen5_or_later();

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
