// The kernels that read evenly spaced columns: a gather, and a formula of many terms in one pass.
#pragma once

#include "../ops/rowwise.h"
#include "elementary.h"

namespace kvpass::KVPASS_VARIANT {

// The second load starts one early, so as to end at the last value that is wanted.
template <int... Lane>
KVPASS_INLINE Vec load_every_other(const float* from, std::integer_sequence<int, Lane...>) {
  const Vec low = load(from), high = load(from + kLanes - 1);
  return Vec{(2 * Lane < kLanes ? low[2 * Lane % kLanes] : high[(2 * Lane + 1) % kLanes])...};
}

KVPASS_INLINE void copy_strided(const float* from, Index stride, float* to, Index count) {
  Index j = 0;
  if (stride == 0) {
    for (; j + kLanes <= count; j += kLanes) store(to + j, splat(*from));
  } else if (stride == 1) {
    for (; j + kLanes <= count; j += kLanes) store(to + j, load(from + j));
  } else if (stride == 2) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    for (; j + kLanes <= count; j += kLanes) store(to + j, load_every_other(from + 2 * j, lanes));
  }
  for (; j < count; ++j) to[j] = from[j * stride];
}

inline void run(const Gather& op, const Step&, Index rows, Worker& worker) {
  for_each_row(worker, rows, [&](Index i) {
    float* out = row(op.out, i);
    for (const Read& piece : op.pieces) {
      copy_strided(row(op.sources[piece.source], i) + piece.start, piece.stride, out, piece.run);
      out += piece.run;
    }
  });
}

// Columns at a time. Every term's values for them stay in the L1 cache.
constexpr Index kStripColumns = 128;

// Columns [first, first + count), and zeros to the end of the last vector.
inline void read_strip(const Read& read, const float* source, Index first, Index count, float* to) {
  store(to + (count - 1) / kLanes * kLanes, Vec{});
  const float* run = source + read.start + first / read.run * read.run_stride;
  for (Index done = 0, within = first % read.run; done < count; within = 0, run += read.run_stride) {
    const Index taken = lesser(read.run - within, count - done);
    copy_strided(run + within * read.stride, read.stride, to + done, taken);
    done += taken;
  }
}

__attribute__((flatten)) inline void compute_strip(const Term& term, const float (*values)[kStripColumns],
                                                   Index count, float* to) {
  const auto each = [&](auto function) {
    const float *a = values[term.a], *b = values[term.b], *c = values[term.c];
    for (Index j = 0; j < count; j += kLanes) store(to + j, function(load(a + j), load(b + j), load(c + j)));
  };
  const auto of_two = [&](auto function) { each([&](Vec a, Vec b, Vec) { return function(a, b); }); };
  const auto of_one = [&](auto function) { each([&](Vec a, Vec, Vec) { return function(a); }); };
  const auto truth = [&](auto holds) {
    of_two([&](Vec a, Vec b) { return holds(a, b) ? splat(1) : Vec{}; });
  };
  switch (term.function) {
    case Function::read:
    case Function::number: return;
    case Function::activate: return of_one([&](Vec a) { return activate(term.activation, a); });
    case Function::abs: return of_one([](Vec a) { return magnitude(a); });
    case Function::floor: return of_one([](Vec a) { return round_down(a); });
    case Function::sqrt: return of_one([](Vec a) { return square_root(a); });
    case Function::exp: return of_one([](Vec a) { return unbounded_exp(a); });
    case Function::expm1: return of_one([](Vec a) { return exp_minus_one(a); });
    case Function::log: return of_one([](Vec a) { return logarithm(a); });
    case Function::log1p: return of_one([](Vec a) { return log_one_plus(a); });
    case Function::add: return of_two([](Vec a, Vec b) { return a + b; });
    case Function::sub: return of_two([](Vec a, Vec b) { return a - b; });
    case Function::mul: return of_two([](Vec a, Vec b) { return a * b; });
    case Function::div: return of_two([](Vec a, Vec b) { return a / b; });
    case Function::pow: return of_two([](Vec a, Vec b) { return power_of(a, b); });
    case Function::minimum: return of_two([](Vec a, Vec b) { return a == a ? smaller(a, b) : a; });
    case Function::maximum: return of_two([](Vec a, Vec b) { return a == a ? larger(a, b) : a; });
    case Function::lt: return truth([](Vec a, Vec b) { return a < b; });
    case Function::le: return truth([](Vec a, Vec b) { return a <= b; });
    case Function::eq: return truth([](Vec a, Vec b) { return a == b; });
    case Function::ne: return truth([](Vec a, Vec b) { return a != b; });
    case Function::where: return each([](Vec a, Vec b, Vec c) { return a != 0 ? b : c; });
  }
}

inline void run(const Pointwise& op, const Step&, Index rows, Worker& worker) {
  const Index terms = op.terms.size(), width = op.out.width;
  alignas(kCacheLine) float values[kMaxTerms][kStripColumns];
  for_each_row(worker, rows, [&](Index i) {
    for (Index first = 0; first < width; first += kStripColumns) {
      const Index count = lesser(kStripColumns, width - first);
      for (Index t = 0; t < terms; ++t) {
        const Term& term = op.terms[t];
        if (term.function == Function::read) {
          read_strip(term.read, row(op.sources[term.read.source], i), first, count, values[t]);
        } else if (term.function != Function::number) {
          compute_strip(term, values, count, values[t]);
        } else if (first == 0) {
          copy_strided(&term.number, 0, values[t], round_up(count, kLanes));
        }
      }
      copy_strided(values[terms - 1], 1, row(op.out, i) + first, count);
    }
  });
}

}  // namespace kvpass::KVPASS_VARIANT
