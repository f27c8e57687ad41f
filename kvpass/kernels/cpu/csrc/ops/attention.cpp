#include "attention.h"

#include "../sealed_format.h"
#include "bindings.h"
#include "resolver.h"

namespace kvpass {
namespace {

struct AttentionChecks : Resolver {
  // Returns its length.
  Index dense_cache(Operand& cache, Index heads) const {
    matrix(cache);
    require(heads > 0 && heads <= kMaxHeads && cache.rows % (rows_ * heads) == 0,
            "a cache's rows do not divide among its heads");
    require(cache.rows == 1 || cache.stride == cache.width, "a cache's rows have gaps");
    return cache.rows / (rows_ * heads);
  }

  void operator()(WriteRow& op) const {
    activations(op.x, op.x.width);
    require(op.cache.width > 0 && op.x.width % op.cache.width == 0, "a row does not divide into heads");
    const Index heads = op.x.width / op.cache.width, length = dense_cache(op.cache, heads);
    require(present(op.place) != present(op.past), "a row needs either a place or a past");
    if (present(op.place)) return floats(op.place, 1);
    require(dense_cache(op.past, heads) == length - 1 && op.past.width == op.cache.width &&
                op.past.dtype == op.cache.dtype,
            "a cache is not its past and one row more");
  }

  void operator()(DenseAttend& op) const {
    const Index length = dense_cache(op.k, op.kv_heads);
    require(dense_cache(op.v, op.kv_heads) == length && op.k.dtype == op.v.dtype, "keys and values differ");
    activations(op.q, op.q.width);
    require(op.q.width % (op.kv_heads * op.k.width) == 0, "queries do not divide among the heads");
    activations(op.out, op.q.width / op.k.width * op.v.width);
    if (!present(op.bias)) return;
    floats(op.bias, 1);
    require((op.bias.rows == length || op.bias.rows == rows_ * length) &&
                (op.bias.rows == 1 || op.bias.stride == 1),
            "a bias has not one value for each position");
  }

  void operator()(StoreKV& op) const {
    layer(op.kv);
    activations(op.k, op.kv.kv_heads * op.kv.key_size);
    activations(op.v, op.kv.kv_heads * op.kv.value_size);
    rotary(op.rotary, op.kv.key_size);
  }

  void operator()(SealKV& op) const {
    require(op.kv.bits != 0, "sealing needs sealed blocks");
    layer(op.kv);
  }

  void operator()(Attend& op) const {
    layer(op.kv);
    require(op.heads > 0 && op.heads <= kMaxHeads && op.heads % op.kv.kv_heads == 0,
            "the heads are no multiple of the KV heads, or more than 4096");
    require(op.window >= Index(op.chunked) && op.window <= kMaxSize, "a window is out of range");
    activations(op.q, op.heads * op.kv.key_size);
    activations(op.out, op.heads * op.kv.value_size);
    rotary(op.rotary, op.kv.key_size);
    if (present(op.value_q)) activations(op.value_q, op.out.width);
    if (present(op.slopes)) repeatable(op.slopes, op.heads);
    if (present(op.sinks)) repeatable(op.sinks, op.heads);
    if (present(op.bias)) {
      repeatable(op.bias, op.bias.width);
      require(step_.last_position < op.bias.width, "the mask is shorter than the keys");
    }
  }

  static bool is_in_runs(const std::vector<Index>& columns) {
    for (std::size_t j = 0; j < columns.size(); ++j) {
      if (j % 16 && columns[j] != columns[j - 1] + 1) return false;
    }
    return columns.size() % 16 == 0;
  }

  void rotary(Rotary& rotary, Index size) const {
    if (!present(rotary.cos)) return;
    activations(rotary.cos, size);
    activations(rotary.sin, size);
    require(Index(rotary.first.size()) == size && Index(rotary.second.size()) == size,
            "a rotation does not match the head size");
    // They never change, and this is a large part of a small model's checks.
    if (rotary.is_in_runs) return;
    require_below(rotary.first, size);
    require_below(rotary.second, size);
    rotary.is_in_runs = is_in_runs(rotary.first) && is_in_runs(rotary.second);
  }

  void layer(LayerKV& kv) const {
    require_every_token();
    require(kv.kv_heads > 0 && kv.kv_heads <= kMaxHeads && kv.key_size > 0 && kv.key_size <= kMaxHeadSize &&
                kv.value_size > 0 && kv.value_size <= kMaxHeadSize,
            "head counts and sizes must lie between 1 and 4096");
    matrix(kv.keys);
    matrix(kv.values);
    require(kv.keys.dtype == kv.values.dtype, "keys and values differ in dtype");
    require(kv.keys.width == kv.kv_heads * kv.key_size * kBlockSize &&
                kv.values.width == kv.kv_heads * kv.value_size * kBlockSize,
            "the pool's blocks have the wrong size");
    require(kv.group >= 0 && kv.group < Index(step_.groups.size()), "a layer's group has no block tables");
    const GroupExtent& group = step_.groups[kv.group];
    require(group.covers_positions, "a position has no block");
    require(group.last_block < kv.keys.rows && group.last_block < kv.values.rows,
            "a block lies outside the pool");
    if (kv.bits != 0) sealed_blocks(kv);
  }

  void sealed_blocks(LayerKV& kv) const {
    require((kv.bits >= 2 && kv.bits <= 4) || kv.bits == 8, "sealed blocks have 2, 3, 4 or 8 bits");
    matrix(kv.sealed, true);
    require(kv.sealed.width == kv.kv_heads * SealedFormat(kv.bits, kv.key_size, kv.value_size).record_bytes,
            "the pool's sealed blocks have the wrong size");
    require((reinterpret_cast<std::uintptr_t>(kv.sealed.data) | kv.sealed.stride) % 2 == 0,
            "sealed blocks must lie at even addresses");
    require(step_.sealed_blocks.size() == step_.blocks.size(),
            "each sequence needs a table of sealed blocks");
    require(step_.groups[kv.group].last_sealed_block < kv.sealed.rows,
            "a sealed block lies outside the pool");
  }
};

}  // namespace

void resolve(AttentionOp& op, const Resolver& resolver) { std::visit(AttentionChecks{resolver}, op); }

void define_attention(nb::module_& m) {
  nb::class_<Rotary>(m, "Rotary")
      .def(nb::init<O, O, Indices, Indices>(), "cos"_a, "sin"_a, "first"_a, "second"_a);
  nb::class_<LayerKV>(m, "LayerKV")
      .def(nb::init<O, O, Index, Index, Index, O, Index, Index>(), "keys"_a, "values"_a, "kv_heads"_a,
           "key_size"_a, "value_size"_a, "sealed"_a, "bits"_a, "group"_a);
  nb::class_<StoreKV>(m, "StoreKV").def(nb::init<O, O, Rotary, LayerKV>(), "k"_a, "v"_a, "rotary"_a, "kv"_a);
  nb::class_<WriteRow>(m, "WriteRow").def(nb::init<O, O, O, O>(), "cache"_a, "x"_a, "place"_a, "past"_a);
  nb::class_<DenseAttend>(m, "DenseAttend")
      .def(nb::init<O, O, O, O, O, Index, float>(), "out"_a, "q"_a, "k"_a, "v"_a, "bias"_a, "kv_heads"_a,
           "scale"_a);
  nb::class_<SealKV>(m, "SealKV").def(nb::init<LayerKV>(), "kv"_a);
  nb::class_<Attend>(m, "Attend")
      .def(nb::init<O, O, Rotary, LayerKV, O, Index, Index, float, float, bool, bool, O, O, O>(), "out"_a,
           "q"_a, "rotary"_a, "kv"_a, "bias"_a, "heads"_a, "window"_a, "scale"_a, "softcap"_a,
           "round_inputs"_a, "chunked"_a, "slopes"_a, "sinks"_a, "value_q"_a);
}

}  // namespace kvpass
