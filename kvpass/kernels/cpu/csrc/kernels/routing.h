// The kernels that choose a token's experts, and mix what they yield. A place in a run is held as a float.
#pragma once

#include "../ops/rowwise.h"
#include "activations.h"

namespace kvpass::KVPASS_VARIANT {

// Calls body(token, x, out, count) for each run of x, and its `count` results.
template <class Op, class Body>
KVPASS_INLINE void for_each_run(const Op& op, Index rows, Worker& worker, Body body) {
  const Index runs = op.x.width / op.size, count = op.out.width / runs;
  for_each_row(worker, rows, [&](Index i) {
    for (Index run = 0; run < runs; ++run) {
      body(i, row(op.x, i) + run * op.size, row(op.out, i) + run * count, count);
    }
  });
}

KVPASS_INLINE float sum_of(const float* x, Index size) {
  Vec sum{};
  for (Index j = 0; j < size; j += kLanes) sum += load(x + j, size - j);
  return sum_lanes(sum);
}

inline void run(const SumRuns& op, const Step&, Index rows, Worker& worker) {
  for_each_run(op, rows, worker,
               [&](Index, const float* x, float* out, Index) { *out = sum_of(x, op.size); });
}

inline void run(const Softmax& op, const Step&, Index rows, Worker& worker) {
  for_each_run(op, rows, worker, [](Index, const float* x, float* out, Index size) {
    float most = x[0];
    for (Index j = 1; j < size; ++j) most = x[j] > most ? x[j] : most;
    for (Index j = 0; j < size; j += kLanes) store(out + j, exp(load(x + j, size - j) - most), size - j);
    const float sum = sum_of(out, size);
    for (Index j = 0; j < size; j += kLanes) store(out + j, load(out + j, size - j) / sum, size - j);
  });
}

inline void run(const TopPlaces& op, const Step&, Index rows, Worker& worker) {
  for_each_run(op, rows, worker, [&](Index, const float* x, float* top, Index count) {
    // As for torch, a NaN is the largest of all.
    const auto beats = [&](Index j, float place) {
      const float other = x[Index(place)];
      return other == other && !(x[j] <= other);
    };
    for (Index j = 0; j < op.size; ++j) {
      if (j >= count && !beats(j, top[count - 1])) continue;
      Index at = lesser(j, count - 1);
      for (; at > 0 && beats(j, top[at - 1]); --at) top[at] = top[at - 1];
      top[at] = j;
    }
  });
}

inline void run(const Take& op, const Step&, Index rows, Worker& worker) {
  for_each_run(op, rows, worker, [&](Index i, const float* x, float* out, Index count) {
    const float* places = row(op.places, i) + (out - row(op.out, i));
    for (Index j = 0; j < count; ++j) {
      const Index place = place_within(places[j], op.size);
      out[j] = place < op.size ? x[place] : __builtin_nanf("");
    }
  });
}

inline void run(const LookUp& op, const Step&, Index rows, Worker& worker) {
  const Index width = op.table.width;
  with_type(op.table.dtype, [&](auto type) {
    for_each_row(worker, rows, [&](Index i) {
      for (Index j = 0; j < op.places.width; ++j) {
        const Index place = place_within(row(op.places, i)[j], op.table.rows);
        float* out = row(op.out, i) + j * width;
        if (place < op.table.rows) {
          convert_row(row<decltype(type)>(op.table, place), out, width);
        } else {
          for (Index k = 0; k < width; ++k) out[k] = __builtin_nanf("");
        }
      }
    });
  });
}

inline void run(const Mix& op, const Step&, Index rows, Worker& worker) {
  const Index width = op.out.width;
  for_each_row(worker, rows, [&](Index i) {
    const float *x = row(op.x, i), *shares = row(op.shares, i);
    for (Index j = 0; j < width; j += kLanes) {
      Vec sum{};
      for (Index run = 0; run < op.shares.width; ++run) {
        sum = madd(load(x + run * width + j, width - j), splat(shares[run]), sum);
      }
      store(row(op.out, i) + j, sum, width - j);
    }
  });
}

}  // namespace kvpass::KVPASS_VARIANT
