// One short measurement a call of what this machine can read and compute. Built for the CPU at hand,
// and independent of kvpass's own kernels.
#include <omp.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#ifdef __AVX512F__
#include <immintrin.h>
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));

constexpr long kBytes = 1L << 30, kIterations = 20'000'000;
constexpr int kChains = kLanes == 16 ? 24 : 12;
volatile float sink;

template <class Body>
double seconds(int threads, Body body) {
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  sink = body(omp_get_thread_num());
  return omp_get_wtime() - start;
}

const Vec* filled_memory() {
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  return static_cast<const Vec*>(std::memset(memory, 0x3c, kBytes));
}

template <int Streams, bool Prefetch>
double read_rate(const Vec* data, int threads) {
  // Not a power of two, or the streams would fall in the same cache sets.
  const long length = kBytes / sizeof(Vec) / threads / Streams - 88;
  const double time = seconds(threads, [&](int thread) {
    const Vec* own = data + thread * Streams * length;
    Vec sums[Streams][2] = {};
    for (long i = 0; i + 1 < length; i += 2) {
      for (int s = 0; s < Streams; ++s) {
        const Vec* pair = own + s * length + i;
        for (int at = 0; Prefetch && at < 2 * int(sizeof(Vec)); at += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(pair) + 1024 + at, 0, 2);
        }
        sums[s][0] += pair[0], sums[s][1] += pair[1];
      }
    }
    Vec total{};
    for (auto& pair : sums) total += pair[0] + pair[1];
    return total[sink != 0];
  });
  return length * sizeof(Vec) * Streams * threads / time / 1e9;
}

template <class Step>
double arithmetic_rate(int threads, int flops_per_lane, Step step) {
  const double time = seconds(threads, [&](int) {
    Vec sums[kChains], factor = Vec{} + sink * 0;
    for (int c = 0; c < kChains; ++c) sums[c] = factor + float(c);
    for (long i = 0; i < kIterations; ++i) {
#pragma GCC unroll 24
      for (int c = 0; c < kChains; ++c) sums[c] = step(sums[c], factor);
    }
    Vec total{};
    for (Vec sum : sums) total += sum;
    return total[sink != 0];
  });
  return 1e-9 * threads * kIterations * kChains * kLanes * flops_per_lane / time;
}

// Each thread reads one stream, or four, or four that it prefetches into the L2 cache: `way` 0, 1 or 2.
// Returns 0 if there is no memory to read.
extern "C" double read_gb_s(int threads, int way) {
  static const Vec* data = filled_memory();
  if (!data) return 0;
  return (way == 0   ? read_rate<1, false>
          : way == 1 ? read_rate<4, false>
                     : read_rate<4, true>)(data, threads);
}

// Of bf16 products on AMX's tiles, or 0 if there are none to be had.
double tile_gflop_s([[maybe_unused]] int threads) {
#ifdef __AMX_BF16__
  if (syscall(SYS_arch_prctl, 0x1023, 18) != 0) return 0;
  constexpr long kRounds = kIterations / 8;
  const double time = seconds(threads, [](int) {
    alignas(64) unsigned char config[64] = {1}, factor[1024];
    for (int tile = 0; tile < 8; ++tile) config[16 + 2 * tile] = 64, config[48 + tile] = 16;
    for (int i = 0; i < 1024; ++i) factor[i] = i % 2 ? 0x3c | (i * 37 & 0x80) : i * 101;
    asm volatile("ldtilecfg %0" : : "m"(config), "r"(factor) : "memory");
    _tile_loadd(4, factor, 64);
    _tile_loadd(5, factor, 64);
    for (long i = 0; i < kRounds; ++i) {
      _tile_dpbf16ps(0, 4, 5);
      _tile_dpbf16ps(1, 4, 5);
      _tile_dpbf16ps(2, 4, 5);
      _tile_dpbf16ps(3, 4, 5);
    }
    _tile_release();
    return 0.0f;
  });
  return 1e-9 * threads * kRounds * 4 * (2 * 16 * 16 * 32) / time;
#else
  return 0;
#endif
}

// With tiles or bf16 dot products where the CPU has them, and otherwise in fp32.
extern "C" double peak_gflop_s(int threads) {
  if (const double rate = tile_gflop_s(threads)) return rate;
#ifdef __AVX512BF16__
  return arithmetic_rate(
      threads, 4, [](Vec sum, Vec x) -> Vec { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x)); });
#else
  return arithmetic_rate(threads, 2, [](Vec sum, Vec x) { return sum * x + x; });
#endif
}

// With dot products of bytes where the CPU has VNNI but no tiles, and otherwise twice the above.
extern "C" double peak_byte_gop_s(int threads) {
  if (const double rate = tile_gflop_s(threads)) return 2 * rate;
#ifdef __AVX512VNNI__
  return arithmetic_rate(threads, 8, [](Vec sum, Vec x) {
    asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x));  // with the intrinsic, GCC copies the sums
    return sum;
  });
#elif defined(__AVXVNNI__)
  return arithmetic_rate(threads, 8, [](Vec sum, Vec x) {
    asm("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x));
    return sum;
  });
#else
  return 2 * peak_gflop_s(threads);
#endif
}
