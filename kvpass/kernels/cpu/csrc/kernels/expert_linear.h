// A linear for each expert that some token chose, on those tokens alone. No other expert's rows are read.
// All experts' work is shared out at once, so that small ones keep many threads busy too.
#pragma once

#include "linear.h"

namespace kvpass::KVPASS_VARIANT {

// The step's choices by expert, in groups of at most one batch. Each thread sorts its own, to save a barrier.
class ExpertGroups {
 public:
  ExpertGroups(const ExpertLinear& op, Index tokens, Carver& own)
      : choices(tokens * op.chosen.width),
        outputs(op.linear.out.width / op.chosen.width),
        op_(op),
        ends_(own.take<Index>(op.experts + 2)),
        sorted_(own.take<Choice>(choices)),
        groups_(own.take<Group>(choices)) {}

  // Returns the number of groups.
  Index sort() const {
    for (Index expert = 0; expert < op_.experts + 2; ++expert) ends_[expert] = 0;
    for_each_choice([&](Choice, Index expert) { ++ends_[expert + 1]; });
    for (Index expert = 0; expert < op_.experts; ++expert) ends_[expert + 1] += ends_[expert];
    for_each_choice([&](Choice choice, Index expert) { sorted_[ends_[expert]++] = choice; });

    Index count = 0;
    for (Index expert = 0, at = 0; expert < op_.experts; ++expert) {
      const Index first_row = expert * (op_.linear.weights[0].rows / op_.experts);
      while (const Index left = ends_[expert] - at) {
        const Index tokens = ceil_div(left, ceil_div(left, kBatchTokens));
        groups_[count++] = {tokens, outputs, first_row, sorted_ + at};
        at += tokens;
      }
    }
    return count;
  }

  const Group& operator[](Index i) const { return groups_[i]; }
  Index choices_before(Index i) const { return groups_[i].choices - sorted_; }

  void clear_strays() const {
    const Group strays{choices - ends_[op_.experts - 1], outputs, 0, sorted_ + ends_[op_.experts - 1]};
    for (Index t = 0; t < strays.tokens; ++t) {
      __builtin_memset(strays.in(op_.linear.out, outputs, t), 0, outputs * sizeof(float));
    }
  }

  const Index choices, outputs;

 private:
  // A choice that is no expert's number goes after the last expert.
  template <class Body>
  void for_each_choice(Body body) const {
    for (Index token = 0; token < choices / op_.chosen.width; ++token) {
      for (Index rank = 0; rank < op_.chosen.width; ++rank) {
        body(Choice{token, rank}, place_within(row(op_.chosen, token)[rank], op_.experts));
      }
    }
  }

  const ExpertLinear& op_;
  Index* ends_;
  Choice* sorted_;
  Group* groups_;
};

template <class Products>
Index input_bytes_a_choice(const ExpertLinear& op, const Step& step) {
  return Products::kInputPadding * scratch<Products>(op.linear, step, 1, 1).shared;
}

template <class Products>
Scratch scratch(const ExpertLinear& op, const Step& step, Index rows, int) {
  Carver own;
  const ExpertGroups groups(op, rows, own);
  Index most = 0;
  for (Index tokens = 1; tokens <= lesser(groups.choices, kBatchTokens); ++tokens) {
    most = greater(most, scratch<Products>(op.linear, step, tokens, 1).own);
  }
  return {groups.choices * input_bytes_a_choice<Products>(op, step), own.used + most};
}

template <class Products>
void run(const ExpertLinear& op, const Step& step, Index rows, Worker& worker) {
  Carver own{worker.own};
  const ExpertGroups groups(op, rows, own);
  const Index count = groups.sort(), input_bytes = input_bytes_a_choice<Products>(op, step);
  if (worker.thread == 0) groups.clear_strays();

  const auto kernel = [&](Index i) {
    Carver inputs{worker.shared + groups.choices_before(i) * input_bytes}, rest = own;
    return LinearKernel<Products>(op.linear, groups[i], inputs, rest);
  };
  for_each_task(worker, count, [&](Index i) {
    const Products products = kernel(i).products;
    for (Index piece = 0; piece < products.pieces; ++piece) products.prepare(piece, groups[i]);
  });
  worker.team.barrier(worker.ahead);
  share_out<Products>(
      worker, count, groups.outputs, [&](Index i) { return kernel(i).products.most_rows; },
      [&](Index i, Index first, Index outputs) { kernel(i).compute({0, groups[i].tokens, first, outputs}); });
}

}  // namespace kvpass::KVPASS_VARIANT
