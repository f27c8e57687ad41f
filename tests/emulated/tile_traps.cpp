// Preloaded into a process, this lets kvpass's real AMX machine code run on a CPU that lacks only the tiles.
// Each tile instruction faults, and is decoded and handed to tiles.cpp. Only kvpass is told that they exist.
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>

#include <cstring>
#include <initializer_list>

#include "tiles.h"

namespace {

using namespace kvpass::tiles;

constexpr unsigned kAmx = 1u << 22 | 1u << 24 | 1u << 25;
constexpr int kRequestPermission = 0x1023;
bool is_trapping;

// The C library's own.
const auto real_syscall = [](auto... arguments) {
  static const auto call = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  return call(arguments...);
};

int real_sigaction(int signal, const struct sigaction* action, struct sigaction* before) {
  static const auto call = reinterpret_cast<decltype(&sigaction)>(dlsym(RTLD_NEXT, "sigaction"));
  return call(signal, action, before);
}

bool trap_cpuid(bool traps) { return real_syscall(SYS_arch_prctl, ARCH_SET_CPUID, !traps) == 0; }

// The operands of an instruction with a three-byte VEX prefix.
struct Operands {
  int reg, rm, vvvv;
  char* address = nullptr;
  std::int64_t index = 0;  // scaled. A tile's load or store takes it as the stride.
  const std::uint8_t* end;

  Operands(const std::uint8_t* code, const greg_t* registers)
      : reg(code[4] >> 3 & 7), rm(code[4] & 7), vvvv(~code[2] >> 3 & 15), end(code + 5) {
    constexpr int kByNumber[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                   REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const int mod = code[4] >> 6, high_index = ~code[1] >> 3 & 8, high_base = ~code[1] >> 2 & 8;
    if (mod == 3) return;
    int base = rm;
    if (rm == 4) {
      const int sib = *end++, number = high_index | (sib >> 3 & 7);
      if (number != 4) index = registers[kByNumber[number]] * (1 << (sib >> 6));
      base = sib & 7;
    }
    const bool has_base = mod != 0 || base != 5;
    std::int32_t offset = 0;
    if (mod == 1) offset = std::int8_t(*end++);
    if (mod == 2 || !has_base) std::memcpy(&offset, end, 4), end += 4;
    const greg_t from = has_base ? registers[kByNumber[high_base | base]] : rm == 5 ? greg_t(end) : 0;
    address = reinterpret_cast<char*>(from + offset);
  }
};

bool run_tile_instruction(const std::uint8_t* code, greg_t* registers) {
  enum { kPlain, k66, kF3, kF2 };
  if (code[0] != 0xc4 || (code[1] & 31) != 2 || (code[2] & 0x84) != 0) return false;
  const Operands its(code, registers);
  Config config;
  switch (code[3] << 2 | (code[2] & 3)) {
    case 0x49 << 2 | kPlain:
      its.address             ? std::memcpy(&config, its.address + its.index, sizeof config),
          load_config(config) : release();
      break;
    case 0x49 << 2 | k66:
      store_config(config), std::memcpy(its.address + its.index, &config, sizeof config);
      break;
    case 0x49 << 2 | kF2: zero(its.reg); break;
    case 0x4b << 2 | k66:
    case 0x4b << 2 | kF2: load(its.reg, its.address, its.index); break;
    case 0x4b << 2 | kF3: store(its.reg, its.address, its.index); break;
    case 0x5c << 2 | kF3: multiply(Factors::bf16, its.reg, its.rm, its.vvvv); break;
    case 0x5e << 2 | kF2: multiply(Factors::signed_bytes, its.reg, its.rm, its.vvvv); break;
    case 0x5e << 2 | kF3: multiply(Factors::unsigned_bytes, its.reg, its.rm, its.vvvv); break;
    default: return false;
  }
  registers[REG_RIP] = greg_t(its.end);
  return true;
}

bool run_cpuid(const std::uint8_t* code, greg_t* registers) {
  if (code[0] != 0x0f || code[1] != 0xa2) return false;
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  unsigned a, b, c, d;
  trap_cpuid(false);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  trap_cpuid(true);
  Dl_info asker;
  if (leaf == 7 && subleaf == 0 && dladdr(code, &asker) && std::strstr(asker.dli_fname, "/_native."))
    d |= kAmx;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
  return true;
}

// Any other fault comes again, and then ends the process.
void on_fault(int fault, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const auto* code = reinterpret_cast<const std::uint8_t*>(registers[REG_RIP]);
  if (!(fault == SIGILL ? run_tile_instruction : run_cpuid)(code, registers)) signal(fault, SIG_DFL);
}

[[gnu::constructor]] void start() {
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & kAmx) || !trap_cpuid(true)) return;
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  for (const int fault : {SIGILL, SIGSEGV}) real_sigaction(fault, &action, nullptr);
  is_trapping = true;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The handlers above must stay.
int sigaction(int signal, const struct sigaction* action, struct sigaction* before) noexcept {
  return real_sigaction(signal, is_trapping && (signal == SIGILL || signal == SIGSEGV) ? nullptr : action,
                        before);
}

long trapping_syscall(long number, long a, long b, long c, long d, long e, long f) asm("syscall");
long trapping_syscall(long number, long a, long b, long c, long d, long e, long f) {
  constexpr long kTileData = 18;
  if (is_trapping && number == SYS_arch_prctl && int(a) == kRequestPermission && int(b) == kTileData) {
    return request_permission() ? 0 : -1;
  }
  return real_syscall(number, a, b, c, d, e, f);
}
}
#pragma GCC visibility pop
