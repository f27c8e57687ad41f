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

// out = (the sources side by side)[:, columns]
struct Gather {
  Operand out;
  std::vector<Operand> sources;
  std::vector<Index> columns;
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

using RowwiseOp =
    std::variant<Norm, Activate, Arithmetic, Gather, SelectRows, Mix, Softmax, SumRuns, TopPlaces, Take>;

}  // namespace kvpass
