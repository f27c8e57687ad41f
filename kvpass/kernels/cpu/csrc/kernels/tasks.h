// What every kernel needs to address its operands and to share out its work.
#pragma once

#include <type_traits>

#include "../worker.h"

namespace kvpass::KVPASS_VARIANT {

// Not std::min and std::max: a copy of those compiled for this variant could be linked into another.
constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class T = float>
KVPASS_INLINE T* row(const Operand& operand, Index i) {
  return static_cast<T*>(operand.data) + i * operand.stride;
}

constexpr Index kCacheLine = 64;

// Only a hint, so the address need not be valid.
KVPASS_INLINE void prefetch(const void* base, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_ahead));
}

KVPASS_INLINE void prefetch_to_l2(const void* base, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + bytes_ahead), 0,
                     2);
}

template <class T>
struct TypeOf {
  using Type = T;
};

// Calls body(T{}) with the type that a dtype is stored as.
template <class Body>
KVPASS_INLINE void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::f32: return body(float{});
    case DType::bf16: return body(BF16{});
    case DType::f16: return body(F16{});
    case DType::u8:
    case DType::packed: return;  // these have kernels of their own
  }
}

template <int Value>
using Count = std::integral_constant<int, Value>;

// Calls body with `count`, which lies between 1 and Most, as a compile-time constant.
template <int Most, class Body>
KVPASS_INLINE void with_count(Index count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(Count<Most>{});
}

// Some thread calls body(task) for each task. A barrier must come before the next such loop.
template <class Body>
KVPASS_INLINE void for_each_task(Worker& worker, Index tasks, Body body) {
  for (Index task = worker.thread; task < tasks; task = worker.team.next_task()) body(task);
}

template <class Body>
KVPASS_INLINE void for_each_row(Worker& worker, Index rows, Body body) {
  const Index rows_per_task = ceil_div(rows, 4 * worker.team.size);
  for_each_task(worker, ceil_div(rows, rows_per_task), [&](Index task) {
    const Index end = lesser(rows, (task + 1) * rows_per_task);
    for (Index i = task * rows_per_task; i < end; ++i) body(i);
  });
}

// `end` for any value that is not a place below it.
KVPASS_INLINE Index place_within(float place, Index end) {
  return place >= 0 && double(place) < double(end) ? Index(place) : end;
}

// Most kernels need none.
template <class Op>
Scratch scratch(const Op&, const Step&, Index, int) {
  return {};
}

template <class From, class To>
KVPASS_INLINE void convert_row(const From* from, To* to, Index width) {
  for (Index j = 0; j < width; j += kLanes) store(to + j, load(from + j, width - j), width - j);
}

// Hands out aligned arrays from scratch memory. With no memory it only adds up their sizes.
struct Carver {
  char* base = nullptr;
  Index used = 0;

  template <class T>
  T* take(Index count) {
    T* array = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * Index(sizeof(T)), kCacheLine);
    return array;
  }
};

}  // namespace kvpass::KVPASS_VARIANT
