// The OpenMP runtime that torch has loaded. It is looked up, not linked: a compiler would link its own,
// and two pools that spin halve both.
#pragma once

namespace kvpass {

// GNU's entry points, which LLVM's and Intel's runtimes have too.
struct OpenMP {
  void (*parallel)(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
  int (*thread_number)();
  int (*thread_count)();
  int (*pause)(int kind);  // null before OpenMP 5

  // Null if torch runs without OpenMP.
  static const OpenMP* of_torch();
};

}  // namespace kvpass
