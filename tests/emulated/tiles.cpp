// AMX's instructions to the bit, after Intel's description of each. What the hardware faults on raises the
// same signal here.
//
// KVPASS_EMULATED_TILES makes this a machine on which they are "refused", "faulting" or "wrong".
#include "tiles.h"

#include <immintrin.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace kvpass::tiles {
namespace {

struct State {
  Config config;
  alignas(64) std::uint8_t data[kRegisters][kSide][kRowBytes];
};

thread_local State state;
std::atomic<bool> is_permitted;
std::atomic<std::int64_t> loads, stores, multiplies;

bool machine_is(const char* kind) {
  static const char* const given = std::getenv("KVPASS_EMULATED_TILES");
  return given && std::strcmp(given, kind) == 0;
}

void fault_unless(bool holds, const char* rule, int signal = SIGILL) {
  if (holds) return;
  std::fprintf(stderr, "emulated AMX: %s\n", rule);
  std::raise(signal);
  std::abort();
}

struct Shape {
  int rows, words;
};

Shape shape_of(int tile) {
  const Config& config = state.config;
  fault_unless(is_permitted, "Linux was not asked for the tiles");
  fault_unless(config.palette != 0, "no configuration is loaded");
  fault_unless(tile >= 0 && tile < kRegisters && config.rows[tile] != 0, "the tile is not configured");
  fault_unless(config.row_bytes[tile] % 4 == 0, "a row is not whole words");
  return {config.rows[tile], config.row_bytes[tile] / 4};
}

template <class T>
T read(const void* p) {
  T x;
  std::memcpy(&x, p, sizeof x);
  return x;
}

// Two chains of FMAs from zero, over the even and the odd values. Then sum += even + odd.
void add_bf16_products(std::uint8_t* sums, const std::uint8_t* left, int right, int depth) {
  using Words = std::uint32_t __attribute__((vector_size(32)));
  for (int at = 0; at < kRowBytes; at += sizeof(Words)) {
    __m256 even{}, odd{};
    for (int k = 0; k < depth; ++k) {
      const Words a = Words{} + read<std::uint32_t>(left + 4 * k), b = read<Words>(state.data[right][k] + at);
      even = _mm256_fmadd_ps(__m256(a << 16), __m256(b << 16), even);
      odd = _mm256_fmadd_ps(__m256(a & 0xffff0000), __m256(b & 0xffff0000), odd);
    }
    const __m256 sum = read<__m256>(sums + at) + (even + odd);
    std::memcpy(sums + at, &sum, sizeof sum);
  }
}

template <class Right>
void add_byte_products(std::uint8_t* sums, const std::uint8_t* left, int right, int depth) {
  std::uint32_t totals[kSide];
  std::memcpy(totals, sums, sizeof totals);
  for (int k = 0; k < depth; ++k) {
    const std::uint8_t* words = state.data[right][k];
    for (int n = 0; n < kSide; ++n) {
      for (int i = 0; i < 4; ++i) totals[n] += std::int8_t(left[4 * k + i]) * Right(words[4 * n + i]);
    }
  }
  std::memcpy(sums, totals, sizeof totals);
}

}  // namespace

bool request_permission() {
  errno = EINVAL;
  return is_permitted = !machine_is("refused");
}

void load_config(const Config& config) {
  fault_unless(!machine_is("faulting"), "this machine faults on the tiles");
  if (config.palette == 0) return release();
  // The hardware takes a start row, to go on with an interrupted load. A kernel that sets one is wrong.
  bool is_valid = config.palette == 1 && config.start_row == 0;
  for (const std::uint8_t byte : config.reserved) is_valid &= byte == 0;
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], bytes = config.row_bytes[tile];
    is_valid &= rows <= (tile < kRegisters ? kSide : 0) && bytes <= kRowBytes && (rows == 0) == (bytes == 0);
  }
  fault_unless(is_valid, "the configuration is not valid", SIGSEGV);
  state = {config, {}};
}

void store_config(Config& config) { config = state.config; }

void release() { state = {}; }

void zero(int tile) {
  shape_of(tile);
  std::memset(state.data[tile], 0, kBytes);
}

void load(int tile, const void* rows, std::int64_t stride) {
  const Shape shape = shape_of(tile);
  zero(tile);
  for (int r = 0; r < shape.rows; ++r) {
    std::memcpy(state.data[tile][r], static_cast<const char*>(rows) + r * stride, 4 * shape.words);
  }
  ++loads;
}

void store(int tile, void* rows, std::int64_t stride) {
  const Shape shape = shape_of(tile);
  for (int r = 0; r < shape.rows; ++r) {
    std::memcpy(static_cast<char*>(rows) + r * stride, state.data[tile][r], 4 * shape.words);
  }
  ++stores;
}

void multiply(Factors factors, int sums, int left, int right) {
  fault_unless(sums != left && sums != right && left != right, "a product names a tile twice");
  const Shape c = shape_of(sums), a = shape_of(left), b = shape_of(right);
  fault_unless(c.rows == a.rows && a.words == b.rows && b.words == c.words, "the tiles' shapes do not match");
  // Whatever the thread's own mode is, it rounds to nearest, and takes and gives denormals as zero.
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  const auto add_products = factors == Factors::bf16           ? add_bf16_products
                            : factors == Factors::signed_bytes ? add_byte_products<std::int8_t>
                                                               : add_byte_products<std::uint8_t>;
  for (int r = 0; r < c.rows; ++r) {
    add_products(state.data[sums][r], state.data[left][r], right, a.words);
    std::memset(state.data[sums][r] + 4 * c.words, 0, kRowBytes - 4 * c.words);
  }
  _mm_setcsr(mode);
  if (machine_is("wrong")) state.data[sums][0][0] ^= 1;
  ++multiplies;
}

}  // namespace kvpass::tiles

// For ctypes: see emulated_tiles.py.
#pragma GCC visibility push(default)
extern "C" {
using namespace kvpass::tiles;

void tiles_take_counts(std::int64_t* counts) {
  counts[0] = loads.exchange(0), counts[1] = stores.exchange(0), counts[2] = multiplies.exchange(0);
}

void tiles_load_config(const void* config) { load_config(read<Config>(config)); }
void tiles_store_config(void* config) { std::memcpy(config, &state.config, sizeof(Config)); }
void tiles_load(int tile, const void* rows) { load(tile, rows, kRowBytes); }
void tiles_store(int tile, void* rows) { store(tile, rows, kRowBytes); }
void tiles_multiply(int factors, int sums, int left, int right) {
  multiply(Factors(factors), sums, left, right);
}
}
#pragma GCC visibility pop
