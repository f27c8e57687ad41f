// The kernels of ops/recurrent.h, token by token in fp32. Compiled as variant.cpp is.
#include KVPASS_SIMD
#include "state_walk.h"

namespace kvpass::KVPASS_VARIANT {

template <class S>
KVPASS_INLINE void prepare(const CausalConv& op, const S& strip, Index token) {
  strip.will_use(op.x, token), strip.will_use(op.out, token);
}

template <class S>
KVPASS_INLINE void prepare(const DeltaRule& op, const S& strip, Index token) {
  const Index rows = op.state.rows, gates = op.gate.width == op.state.heads ? 1 : rows;
  strip.will_use(op.v, token), strip.will_use(op.out, token);
  prefetch_run(row(op.q, token) + strip.key_head * rows, rows);
  prefetch_run(row(op.k, token) + strip.key_head * rows, rows);
  prefetch_run(row(op.gate, token) + strip.head * gates, gates);
}

template <class S>
KVPASS_INLINE void prepare(const SelectiveScan& op, const S& strip, Index token) {
  const Index rows = op.state.rows;
  strip.will_use(op.x, token), strip.will_use(op.out, token);
  if (op.dt.width == op.x.width) strip.will_use(op.dt, token);
  prefetch_run(row(op.b, token) + strip.key_head * rows, rows);
  prefetch_run(row(op.c, token) + strip.key_head * rows, rows);
}

// S = decay(i, v) S + k u, and then y = q S.
template <class S, class Decay>
KVPASS_INLINE void update(const S strip, Index rows, Decay decay, const float* k, const Vec* u,
                          const float* q, Vec* y) {
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) y[v] = Vec{};
  for (Index i = 0; i < rows; ++i) {
    const Vec key = splat(k[i]), query = splat(q[i]);
    // All loads first, as the compiler cannot tell that a store leaves them alone.
    Vec next[S::kVectors];
    KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) next[v] =
        madd(key, u[v], decay(i, v) * strip.before(i, v));
    KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) {
      strip.after(i, v, next[v]);
      y[v] = madd(query, next[v], y[v]);
    }
  }
}

template <class S>
KVPASS_INLINE void advance(const CausalConv& op, const S strip, Index token, float*) {
  const Index taps = op.state.rows;
  const float *inputs = row(op.x, token) + strip.column, *weights = row(op.weight, 0) + strip.column;
  const Index weight_stride = op.weight.stride;
  Vec sums[S::kVectors];
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) sums[v] =
      op.bias.data ? strip.of(op.bias, 0, v) : Vec{};
  for (Index i = 0; i < taps; ++i) {
    const float* next = i + 1 < taps ? strip.from + (i + 1) * strip.from_stride : inputs;
    KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) {
      const Vec x = strip.get(next, v);
      strip.after(i, v, x);
      sums[v] = madd(x, strip.get(weights + i * weight_stride, v), sums[v]);
    }
  }
  float* out = row(op.out, token) + strip.column;
  for (int v = 0; v < S::kVectors; ++v) strip.put(out, v, activate(op.activation, sums[v]));
}

template <class S>
KVPASS_INLINE void advance(const DeltaRule& op, const S strip, Index token, float* factors) {
  const Index rows = op.state.rows, head = strip.head;
  const float *k = row(op.k, token) + strip.key_head * rows, *gates = row(op.gate, token);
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
  update(strip, rows, decay_of, k, u, row(op.q, token) + strip.key_head * rows, y);
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) strip.put(row(op.out, token) + strip.column, v, y[v]);
}

template <class S>
KVPASS_INLINE void advance(const SelectiveScan& op, const S strip, Index token, float*) {
  const Index rows = op.state.rows, head = strip.head;
  const bool by_head = op.a.rows == 1 && op.a.width == op.state.heads;
  Vec dt[S::kVectors], u[S::kVectors], y[S::kVectors];
  KVPASS_UNROLL for (int v = 0; v < S::kVectors; ++v) {
    dt[v] = by_head ? splat(row(op.dt, token)[head]) : strip.of(op.dt, token, v);
    u[v] = dt[v] * strip.of(op.x, token, v);
  }
  const float *b = row(op.b, token) + strip.key_head * rows, *c = row(op.c, token) + strip.key_head * rows;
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

namespace {

template <class Op>
Scratch room_for(const Op& op) {
  return walk_scratch(op.state);
}

Scratch room_for(const StoreRows&) { return {}; }

template <class Op>
void run(const Op& op, const Step& step, Worker& worker) {
  walk(op, step, worker);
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
