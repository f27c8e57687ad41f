// Picks kernels at run time. This file is compiled for the baseline instruction set.
#include "require.h"
#include "sampling.h"
#include "tile_access.h"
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
namespace generic { extern const Variant variant; extern const SamplingKernels sampling; }
namespace avx2 { extern const Variant variant; extern const SamplingKernels sampling; }
namespace avx2_vnni { extern const Variant variant; }
namespace avx512 { extern const Variant variant; extern const SamplingKernels sampling; }
namespace avx512_vnni { extern const Variant variant; }
namespace avx512_bf16 { extern const Variant variant; }
namespace amx { extern const Variant variant; }
namespace neon { extern const Variant variant; extern const SamplingKernels sampling; }
namespace neon_dot { extern const Variant variant; }
namespace neon_bf16 { extern const Variant variant; }
// clang-format on

namespace {

#ifdef KVPASS_X86
struct X86Extensions {
  bool avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx;
};

X86Extensions x86_extensions() {
  // These builtins also check that the operating system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef KVPASS_EMULATED
  return {avx2, avx2, avx2, avx2, avx2, avx2};
#else
  // Older compilers' builtins have no names for AVX-VNNI and AMX.
  constexpr unsigned kAvxVnni = 1u << 4, kAmx = 1u << 22 | 1u << 24 | 1u << 25;  // BF16, TILE and INT8
  unsigned last_subleaf = 0, of_amx = 0, of_vnni = 0, b, c, d;
  __get_cpuid_count(7, 0, &last_subleaf, &b, &c, &of_amx);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &of_vnni, &b, &c, &d);
  return {avx2,
          (of_vnni & kAvxVnni) != 0,
          __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"),
          __builtin_cpu_supports("avx512vnni") != 0,
          __builtin_cpu_supports("avx512bf16") != 0,
          (of_amx & kAmx) == kAmx};
#endif
}
#endif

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

class Statuses {
 public:
  Statuses() {
    add("generic", "", true, &generic::variant);
#ifdef KVPASS_X86
    const X86Extensions has = x86_extensions();
    const Variant *with_vnni = nullptr, *with_tiles = nullptr;
#ifdef KVPASS_AVX_VNNI
    with_vnni = &avx2_vnni::variant;
#endif
#ifdef KVPASS_TILES
    with_tiles = &amx::variant;
#endif
    add("avx2", "AVX2", has.avx2, &avx2::variant);
    add("avx2_vnni", "AVX-VNNI", has.avx_vnni, with_vnni, "avx2");
    add("avx512", "AVX-512", has.avx512, &avx512::variant);
    add("avx512_vnni", "AVX-512 VNNI", has.avx512_vnni, &avx512_vnni::variant, "avx512");
    add("avx512_bf16", "AVX-512 BF16", has.avx512_bf16, &avx512_bf16::variant, "avx512_vnni");
    add("amx", "AMX", has.amx, with_tiles, "avx512_bf16");
#ifdef KVPASS_TILES
    if (all.back().obstacle.empty()) all.back().obstacle = obstacle_to_tiles();
#endif
#endif
#ifdef KVPASS_ARM
    const ArmExtensions has = arm_extensions();
    add("neon", "NEON", true, &neon::variant);
    add("neon_dot", "DotProd", has.dot, &neon_dot::variant, "neon");
    add("neon_bf16", "BF16", has.bf16, &neon_bf16::variant, "neon_dot");
#endif
  }

  std::vector<VariantStatus> all;

 private:
  // `kernels` is null if the build left them out. They leave some instructions to those of `base`.
  void add(const char* name, const std::string& unit, bool has_unit, const Variant* kernels,
           const std::string& base = "") {
    std::string obstacle;
    for (const VariantStatus& other : all) {
      if (other.name == base) obstacle = other.obstacle;
    }
    if (!kernels)
      obstacle = "kvpass was built without it, as that takes GCC 11 or Clang 12, and for AMX Linux";
    if (!has_unit) obstacle = "the CPU lacks " + unit;
    all.push_back({name, unit, base, has_unit, obstacle, kernels});
  }
};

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

const std::vector<VariantStatus>& variant_statuses() {
  static const Statuses found;
  return found.all;
}

std::vector<std::string> supported_variants() {
  std::vector<std::string> names;
  for (const VariantStatus& status : variant_statuses()) {
    if (status.obstacle.empty()) names.insert(names.begin(), status.name);
  }
  return names;
}

const Variant& find_variant(const std::string& name) {
  for (const VariantStatus& status : variant_statuses()) {
    if (status.name == name && status.obstacle.empty()) return *status.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

const SamplingKernels& find_sampling(const std::string& variant) {
  find_variant(variant);
#if defined(KVPASS_X86)
  if (variant != "generic") return variant.find("avx2") == 0 ? avx2::sampling : avx512::sampling;
#elif defined(KVPASS_ARM)
  if (variant != "generic") return neon::sampling;
#endif
  return generic::sampling;
}

}  // namespace kvpass
