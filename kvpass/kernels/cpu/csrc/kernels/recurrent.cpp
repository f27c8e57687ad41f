// The kernels of ops/recurrent.h, token by token in fp32. Compiled as variant.cpp is.
#include KVPASS_SIMD
#include "state_walk.h"

namespace kvpass::KVPASS_VARIANT {
namespace {

// A head's run of an operand that may have fewer heads.
KVPASS_INLINE const float* of_head(const Operand& operand, Index token, const LayerState& state, Index head) {
  return row(operand, token) + head / (state.heads * state.rows / operand.width) * state.rows;
}

// S = decay(i, v) S + k u, and then y = q S.
template <class S, class Decay>
KVPASS_INLINE void update(const S strip, Index rows, Decay decay, const float* k, const Vec* u,
                          const float* q, Vec* y) {
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) y[v] = Vec{};
  for (Index i = 0; i < rows; ++i) {
    const Vec key = splat(k[i]), query = splat(q[i]);
    KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) {
      const Vec next = madd(key, u[v], decay(i, v) * strip.before(i, v));
      strip.after(i, v, next);
      y[v] = madd(query, next, y[v]);
    }
  }
}

template <class S>
void advance(const CausalConv& op, const S strip, Index token, float*) {
  const Index taps = op.state.rows;
  for (int v = 0; v < S::kVectors; ++v) {
    Vec sum = op.bias.data ? strip.of(op.bias, 0, v) : Vec{};
    for (Index i = 0; i < taps; ++i) {
      const Vec x = i + 1 < taps ? strip.before(i + 1, v) : strip.of(op.x, token, v);
      strip.after(i, v, x);
      sum = madd(x, strip.of(op.weight, i, v), sum);
    }
    strip.put(row(op.out, token) + strip.column, v, activate(op.activation, sum));
  }
}

template <class S>
void advance(const DeltaRule& op, const S strip, Index token, float* factors) {
  const Index rows = op.state.rows, head = strip.head;
  const float *k = of_head(op.k, token, op.state, head), *gates = row(op.gate, token);
  float *decays = factors, *decayed_keys = factors + round_up(rows, kLanes);
  const bool has_one_gate = op.gate.width == op.state.heads;
  Vec decay = exp(splat(gates[head]));
  for (Index i = 0; i < rows; i += kLanes) {
    if (!has_one_gate) decay = exp(load(gates + head * rows + i, rows - i));
    store(decays + i, decay);
    store(decayed_keys + i, decay * load(k + i, rows - i));
  }
  Vec u[S::kVectors] = {}, y[S::kVectors];
  for (Index i = 0; i < rows; ++i) {
    const Vec key = splat(decayed_keys[i]);
    KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) u[v] = madd(key, strip.before(i, v), u[v]);
  }
  const float beta = row(op.beta, token)[head];
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) u[v] = (strip.of(op.v, token, v) - u[v]) * beta;
  const auto decay_of = [&](Index i, int) { return splat(decays[i]); };
  update(strip, rows, decay_of, k, u, of_head(op.q, token, op.state, head), y);
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) strip.put(row(op.out, token) + strip.column, v, y[v]);
}

template <class S>
void advance(const SelectiveScan& op, const S strip, Index token, float*) {
  const Index rows = op.state.rows, head = strip.head;
  const bool by_head = op.a.rows == 1 && op.a.width == op.state.heads;
  Vec dt[S::kVectors], u[S::kVectors], y[S::kVectors];
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) {
    dt[v] = by_head ? splat(row(op.dt, token)[head]) : strip.of(op.dt, token, v);
    u[v] = dt[v] * strip.of(op.x, token, v);
  }
  const float *b = of_head(op.b, token, op.state, head), *c = of_head(op.c, token, op.state, head);
  if (by_head) {
    const Vec decay = exp(dt[0] * row(op.a, 0)[head]);
    update(strip, rows, [&](Index, int) { return decay; }, b, u, c, y);
  } else {
    update(strip, rows, [&](Index i, int v) { return exp(dt[v] * strip.of(op.a, i, v)); }, b, u, c, y);
  }
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) {
    if (op.skip.data) y[v] = madd(strip.of(op.skip, 0, v), strip.of(op.x, token, v), y[v]);
    strip.put(row(op.out, token) + strip.column, v, y[v]);
  }
}

template <class Op>
Scratch room_for(const Op& op) {
  return walk_scratch(op.state);
}

Scratch room_for(const StoreRows&) { return {}; }

template <class Op>
void run(const Op& op, const Step& step, Worker& worker) {
  walk(op.state, step, worker,
       [&](const auto& strip, Index token, float* factors) { advance(op, strip, token, factors); });
}

void run(const StoreRows& op, const Step& step, Worker& worker) {
  if (step.last_log < 0) return;
  for_each_row(worker, step.logs.size(), [&](Index i) {
    if (step.logs[i] < 0) return;
    float* to = row(op.log, step.logs[i]);
    for (const Operand& source : op.sources) {
      convert_row(row(source, i), to, source.width);
      to += source.width;
    }
  });
}

}  // namespace

Scratch scratch_of(const RecurrentOp& any, const Step&, Index, int) {
  return std::visit([](const auto& op) { return room_for(op); }, any);
}

void run_one(const RecurrentOp& any, const Step& step, Index, Worker& worker) {
  std::visit([&](const auto& op) { run(op, step, worker); }, any);
}

}  // namespace kvpass::KVPASS_VARIANT
