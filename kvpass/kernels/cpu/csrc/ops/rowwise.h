// The instructions that do little for each value, routers among them.
#pragma once

#include "../operand.h"

namespace kvpass {

enum class Operation { add, sub, mul, div };

// RMS norm of each run of `size` columns; layer norm if centred.
struct Norm {
  Operand out, x, weight, bias;
  Index size;
  float eps;
  bool centred;
};

struct Activate {
  Operand out, x;
  Activation activation;
};

struct Arithmetic {
  Operand out, x, y;
  Operation operation;
};

// clang-format off
enum class Function {
  read, number, activate,
  abs, floor, sqrt, exp, expm1, log, log1p,
  add, sub, mul, div, pow, minimum, maximum, lt, le, eq, ne,
  where,
};
// clang-format on

// Column j is the source's column start + j / run * run_stride + j % run * stride.
struct Read {
  Index source = 0, start = 0, run = 1, run_stride = 0, stride = 0;
};

// A function of the earlier terms a, b and c, or of as many as it takes.
struct Term {
  Function function;
  Index a = 0, b = 0, c = 0;
  Read read{};
  float number = 0;
  Activation activation = Activation::identity;
};

constexpr Index kMaxTerms = 64;

// out = the last term
struct Pointwise {
  Operand out;
  std::vector<Operand> sources;
  std::vector<Term> terms;
};

// out = the pieces side by side. Each is one run.
struct Gather {
  Operand out;
  std::vector<Operand> sources;
  std::vector<Read> pieces;
};

// out = x[the step's wanted rows]
struct SelectRows {
  Operand out, x;
};

// out = the sum of x's runs of out.width columns, each times its share
struct Mix {
  Operand out, x, shares;
};

// These four act on each run of `size` columns of x.
struct Softmax {
  Operand out, x;
  Index size;
};

struct SumRuns {
  Operand out, x;
  Index size;
};

// The places of a run's largest values, from the largest down. Of equal ones the first comes first.
struct TopPlaces {
  Operand out, x;
  Index size;
};

// A run's values at its own run of `places`, and NaN for a place that it does not have.
struct Take {
  Operand out, x, places;
  Index size;
};

// The table's row at each place, and NaN for a place that it does not have.
struct LookUp {
  Operand out, table, places;
};

using RowwiseOp = std::variant<Norm, Activate, Arithmetic, Pointwise, Gather, SelectRows, Mix, Softmax,
                               SumRuns, TopPlaces, Take, LookUp>;

}  // namespace kvpass
