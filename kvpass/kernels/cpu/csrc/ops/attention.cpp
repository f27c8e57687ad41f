#include "attention.h"

#include "../sealed_format.h"
#include "bindings.h"
#include "resolver.h"

namespace kvpass {
namespace {

struct AttentionChecks : Resolver {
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
  nb::class_<SealKV>(m, "SealKV").def(nb::init<LayerKV>(), "kv"_a);
  nb::class_<Attend>(m, "Attend")
      .def(nb::init<O, O, Rotary, LayerKV, O, Index, Index, float, float, bool, bool, O, O, O>(), "out"_a,
           "q"_a, "rotary"_a, "kv"_a, "bias"_a, "heads"_a, "window"_a, "scale"_a, "softcap"_a,
           "round_inputs"_a, "chunked"_a, "slopes"_a, "sinks"_a, "value_q"_a);
}

}  // namespace kvpass
