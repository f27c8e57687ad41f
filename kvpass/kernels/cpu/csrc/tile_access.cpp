#include "tile_access.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include KVPASS_TILES

namespace kvpass {
namespace {

constexpr int kWords = tiles::kSide * tiles::kSide;

// Whether a tile full of one word, times a tile full of another, is `expected` in every sum.
template <class Sum>
bool gives(Sum expected, std::uint32_t left, std::uint32_t right, void (*multiply)()) {
  std::uint32_t factor[kWords];
  Sum sums[kWords] = {};
  tiles::zero<tiles::kSums>();
  std::fill_n(factor, kWords, left);
  tiles::load<tiles::kLeft>(factor, tiles::kRowBytes);
  std::fill_n(factor, kWords, right);
  tiles::load_once<tiles::kRight>(factor, tiles::kRowBytes);
  multiply();
  tiles::store<tiles::kSums>(sums, tiles::kRowBytes);
  return std::count(sums, sums + kWords, expected) == kWords;
}

// It tries every instruction that the kernels use.
bool multiplies_rightly() {
  using namespace tiles;
  Config before;
  store_config(before);
  load_config(config_for(kSide, kSide, kSide));
  // The bf16 values (2, 3) by (5, -7), and the bytes (1, 2, 3, -4) by (5, 6, 7, -8 or 248).
  const bool is_right = gives(kSide * -11.0f, 0x40404000, 0xc0e040a0, multiply_bf16<kSums, kLeft, kRight>) &&
                        gives(kSide * 70, 0xfc030201, 0xf8070605, multiply_signed<kSums, kLeft, kRight>) &&
                        gives(kSide * -954, 0xfc030201, 0xf8070605, multiply_unsigned<kSums, kLeft, kRight>);
  before.palette ? load_config(before) : release();
  return is_right;
}

pthread_t trying_thread;
sigjmp_buf after_fault;

// Another thread's fault comes again once this returns, and by then finds its own handler back.
void on_fault(int) {
  if (pthread_equal(pthread_self(), trying_thread)) siglongjmp(after_fault, 1);
}

// For as long as it lives, a fault on this thread jumps to `after_fault`.
class FaultTrap {
 public:
  FaultTrap() {
    trying_thread = pthread_self();
    struct sigaction action = {};
    action.sa_handler = on_fault;
    sigset_t faults;
    sigemptyset(&faults);
    for (int i = 0; i < 2; ++i) sigaction(kFaults[i], &action, &handlers_[i]), sigaddset(&faults, kFaults[i]);
    pthread_sigmask(SIG_UNBLOCK, &faults, &blocked_);
  }

  ~FaultTrap() {
    for (int i = 0; i < 2; ++i) sigaction(kFaults[i], &handlers_[i], nullptr);
    pthread_sigmask(SIG_SETMASK, &blocked_, nullptr);
    _mm_setcsr(float_mode_);  // a handler starts with the default one, and a jump out of it keeps that
  }

 private:
  static constexpr int kFaults[2] = {SIGILL, SIGSEGV};
  struct sigaction handlers_[2];
  sigset_t blocked_;
  unsigned float_mode_ = _mm_getcsr();
};

}  // namespace

std::string obstacle_to_tiles() {
  if (!tiles::request_permission()) {
    const int error = errno;
    return std::string("Linux refuses the tiles (") + std::strerror(error) + "): " +
           (error == ENOSPC ? "a thread's signal stack is too small for them"
                            : "it needs version 5.16 or later, and a hypervisor that passes them on");
  }
  // Some virtual machines list the tiles, and fault on them.
  const FaultTrap trap;
  if (sigsetjmp(after_fault, 0)) return "a trial of the tiles faulted, as it does in some virtual machines";
  return multiplies_rightly() ? "" : "a trial of the tiles gave wrong sums";
}

}  // namespace kvpass
