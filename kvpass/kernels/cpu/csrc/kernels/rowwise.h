// The kernels that turn one row into one row: norms, pointwise maths and copies.
#pragma once

#include "../ops/rowwise.h"
#include "activations.h"

namespace kvpass::KVPASS_VARIANT {

inline void run(const SelectRows& op, const Step& step, Index rows, Worker& worker) {
  for_each_row(worker, rows,
               [&](Index i) { convert_row(row(op.x, step.wanted[i]), row(op.out, i), op.out.width); });
}

inline void normalise(const Norm& op, const float* x, float* out) {
  const Index size = op.size;
  float mean = 0;
  if (op.centred) {
    Vec sum{};
    for (Index j = 0; j < size; j += kLanes) sum += load(x + j, size - j);
    mean = sum_lanes(sum) / size;
  }
  Vec squares{};
  for (Index j = 0; j < size; j += kLanes) {
    Vec deviation = load(x + j, size - j) - mean;
    if (size - j < kLanes) deviation = lane_numbers() < float(size - j) ? deviation : Vec{};
    squares = madd(deviation, deviation, squares);
  }
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / size + op.eps);
  for (Index j = 0; j < size; j += kLanes) {
    Vec y = (load(x + j, size - j) - mean) * scale;
    if (op.weight.data) y *= load(row(op.weight, 0) + j, size - j);
    if (op.bias.data) y += load(row(op.bias, 0) + j, size - j);
    store(out + j, y, size - j);
  }
}

inline void run(const Norm& op, const Step&, Index rows, Worker& worker) {
  for_each_row(worker, rows, [&](Index i) {
    for (Index j = 0; j < op.x.width; j += op.size) normalise(op, row(op.x, i) + j, row(op.out, i) + j);
  });
}

inline void run(const Activate& op, const Step&, Index rows, Worker& worker) {
  for_each_row(worker, rows, [&](Index i) {
    for (Index j = 0; j < op.out.width; j += kLanes) {
      const Index left = op.out.width - j;
      store(row(op.out, i) + j, activate(op.activation, load(row(op.x, i) + j, left)), left);
    }
  });
}

KVPASS_INLINE Vec apply(Operation operation, Vec x, Vec y) {
  switch (operation) {
    case Operation::add: return x + y;
    case Operation::sub: return x - y;
    case Operation::mul: return x * y;
    case Operation::div: return x / y;
  }
  return x;
}

inline void run(const Arithmetic& op, const Step&, Index rows, Worker& worker) {
  for_each_row(worker, rows, [&](Index i) {
    for (Index j = 0; j < op.out.width; j += kLanes) {
      const Index left = op.out.width - j;
      const Vec x = load(row(op.x, i) + j, left), y = load(row(op.y, i) + j, left);
      store(row(op.out, i) + j, apply(op.operation, x, y), left);
    }
  });
}

}  // namespace kvpass::KVPASS_VARIANT
