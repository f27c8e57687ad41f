// torch draws the token with the largest weight / noise, and spends its time on noise for tokens that have no
// weight. This skips that noise. It is compiled once for each instruction set, as variant.cpp is.
#include "sampling.h"

#include KVPASS_SIMD
#include "kernels/activations.h"
#include "kernels/twister.h"

namespace kvpass::KVPASS_VARIANT {
namespace {

constexpr float kInfinity = __builtin_inff(), kLowest = -__FLT_MAX__;

// Floats in the order of their values.
std::int64_t rank_of(float x) {
  const std::int32_t bits = load_as<std::int32_t>(&x);
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

float ranked(std::int64_t rank) {
  const std::uint32_t bits = rank < 0 ? 0x80000000 - rank : rank;
  return load_as<float>(&bits);
}

// Scores with a weight each, padded to whole runs. Bisection finds their cuts sooner than sorting would.
struct Weighted {
  const float *scores, *weights;  // without weights, each counts as 1
  Index size;

  double weight_from(float floor) const {
    double total = 0;
    for (Index first = 0; first < size; first += kScoreRun) {
      Vec sum{};
      for (Index i = first; i < first + kScoreRun; i += kLanes) {
        sum += load(scores + i) >= floor ? (weights ? load(weights + i) : splat(1)) : Vec{};
      }
      total += sum_lanes(sum);
    }
    return total;
  }

  // The highest score from which on there is so much weight, or else `floor`. Ties with it are all kept.
  [[gnu::noinline]] float cut(double wanted, float floor, float top) const {
    std::int64_t low = rank_of(floor), high = rank_of(top);
    while (low < high) {
      const std::int64_t middle = low + (high - low + 1) / 2;
      weight_from(ranked(middle)) >= wanted ? low = middle : high = middle - 1;
    }
    return ranked(low);
  }
};

void pad(float* scores, Index size) {
  for (; size % kScoreRun; ++size) scores[size] = -kInfinity;
}

class Row {
 public:
  Row(const float* scores, Index size, float temperature, float* tops)
      : scores_(scores),
        size_(size),
        runs_(ceil_div(size, kScoreRun)),
        temperature_(temperature),
        tops_(tops) {
    for (Index i = 0; i < size % kScoreRun; ++i) tail_[i] = scores[size - size % kScoreRun + i];
    pad(tail_, size % kScoreRun);
    Vec nans{}, top = splat(-kInfinity);
    for (Index run = 0; run < runs_; ++run) {
      Vec largest = splat(-kInfinity), nan{};
      KVPASS_UNROLL for (int i = 0; i < kScoreRun; i += kLanes) {
        const Vec x = load(run_at(run) + i);
        nan = Vec(Ints(nan) | (x != x));
        largest = larger(x, largest);
      }
      tops[run] = largest_lane(largest);
      top = larger(top, largest), nans = Vec(Ints(nans) | Ints(nan));
    }
    pad(tops, runs_);
    top_ = largest_lane(top);
    is_valid_ = __builtin_isfinite(top_ + sum_lanes(nans));
  }

  bool is_valid() const { return is_valid_; }
  float top() const { return top_; }

  const float* run_at(Index run) const {
    return (run + 1) * kScoreRun <= size_ ? scores_ + run * kScoreRun : tail_;
  }

  // The likeliest token's is 1.
  KVPASS_INLINE Vec weights_of(Vec scores) const { return exp((scores - top_) * coldness_); }

  [[gnu::noinline]] double weight_from(float floor) const {
    double total = 0;
    for (Index run = 0; run < runs_; ++run) {
      if (tops_[run] < floor) continue;
      Vec sum{};
      for (int i = 0; i < kScoreRun; i += kLanes) {
        const Vec x = load(run_at(run) + i);
        sum += x >= floor ? weights_of(x) : Vec{};
      }
      total += sum_lanes(sum);
    }
    return total;
  }

  // A score that so many tokens reach, if so many are possible.
  float floor_of_count(Index count) const {
    return Weighted{tops_, nullptr, runs_}.cut(count, kLowest, top_);
  }

  // A score from which on there is so much weight. Below a depth of 87 every weight is 0.
  float floor_of_weight(double wanted) const {
    float depth = 3;
    while (depth < 88 && weight_from(score_at(depth)) < wanted) depth *= 1.4f;
    return score_at(depth);
  }

  // The score of a token that is e^depth times less likely than the likeliest.
  float score_at(float depth) const { return __builtin_fmaxf(kLowest, top_ - depth * temperature_); }

  // In the order of their tokens. Returns how many there are.
  Index gather(float floor, const Candidates& found) const {
    Index count = 0;
    for (Index run = 0; run < runs_; ++run) {
      if (tops_[run] < floor) continue;
      const float* scores = run_at(run);
      // A bit for each score, in two words, as a branch for each would be hard to predict.
      for (int half = 0; half < kScoreRun; half += 32) {
        Bits bits{};
        for (int i = 0; i < 32; i += kLanes)
          bits |= Bits(load(scores + half + i) >= floor) & lane_bits() << i;
        for (auto left = across_lanes(bits, [](Bits a, Bits b) { return a | b; })[0]; left;
             left &= left - 1) {
          const int i = half + __builtin_ctz(left);
          found.tokens[count] = run * kScoreRun + i, found.scores[count++] = scores[i];
        }
      }
    }
    pad(found.scores, count);
    for (Index i = 0; i < round_up(count, kScoreRun); i += kLanes) {
      store(found.weights + i, weights_of(load(found.scores + i)));
    }
    return count;
  }

 private:
  static KVPASS_INLINE Bits lane_bits() {
    Bits bits;
    KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) bits[i] = 1u << i;
    return bits;
  }

  const float* scores_;
  Index size_, runs_;
  float temperature_, coldness_ = 1 / temperature_, top_, *tops_, tail_[kScoreRun];
  bool is_valid_;
};

class Race {
 public:
  // Tokens enter in their order.
  void enter(Index token, float weight, double uniform) {
    // The noise is at least the uniform, so few need the logarithm.
    if (weight <= best_ * uniform) return;
    const double pace = weight / -__builtin_log1p(-uniform);
    if (pace > best_) best_ = pace, winner_ = token;
  }

  Index winner() const { return winner_; }

 private:
  double best_ = 0;
  Index winner_ = 0;
};

Index draw_from_all(const Row& row, Index size, Twister twister) {
  Race race;
  for (Index token = 0; token < size;) {
    const Vec weights = row.weights_of(load(row.run_at(token / kScoreRun) + token % kScoreRun));
    for (int i = 0; i < kLanes && token < size; ++i) race.enter(token++, weights[i], twister.uniform());
  }
  return race.winner();
}

Index draw(const float* scores, Index size, const Truncation& cut, TwisterState& state,
           const Candidates& found) {
  const Row row(scores, size, cut.temperature, found.run_tops);
  if (!row.is_valid()) return -1;
  Twister twister(state);
  const bool has_k = 0 < cut.top_k && cut.top_k < size, has_p = cut.top_p < 1;
  if (!has_k && !has_p && cut.min_p == 0) return draw_from_all(row, size, twister);

  double wanted = has_p && !has_k ? cut.top_p * row.weight_from(kLowest) : 0;
  float floor = has_k   ? row.floor_of_count(cut.top_k)
                : has_p ? row.floor_of_weight(wanted)
                        : row.score_at(1 - __builtin_log(cut.min_p));
  const Index count = row.gather(floor, found);
  const Weighted weighted{found.scores, found.weights, count};
  if (has_k) {
    floor = Weighted{found.scores, nullptr, count}.cut(cut.top_k, floor, row.top());
    wanted = cut.top_p * weighted.weight_from(floor);
  }
  if (has_p) floor = weighted.cut(wanted, floor, row.top());

  Race race;
  Index next = 0;
  for (Index i = 0; i < count; ++i) {
    if (found.scores[i] < floor || found.weights[i] < cut.min_p) continue;
    twister.skip_uniforms(found.tokens[i] - next);
    race.enter(found.tokens[i], found.weights[i], twister.uniform());
    next = found.tokens[i] + 1;
  }
  twister.skip_uniforms(size - next);
  return race.winner();
}

Index argmax(const float* scores, Index size, const Candidates& found) {
  const Row row(scores, size, 1, found.run_tops);
  if (!row.is_valid()) return -1;
  Index token = 0;
  while (found.run_tops[token / kScoreRun] < row.top()) token += kScoreRun;
  while (token < size - 1 && scores[token] < row.top()) ++token;
  return token;
}

Index likeliest(const float* scores, Index size, Index most, const Candidates& found) {
  constexpr Index kCounted = 128;  // about so many tokens share all the probability
  const Row row(scores, size, 1, found.run_tops);
  if (!row.is_valid()) return 0;
  const Index count = row.gather(__builtin_fmaxf(row.floor_of_count(kCounted), row.score_at(10)), found);
  const float total = Weighted{found.scores, found.weights, count}.weight_from(kLowest);
  most = lesser(most, count);
  for (Index rank = 0; rank < most; ++rank) {
    Index best = rank;
    for (Index i = rank; i < count; ++i) best = found.weights[i] > found.weights[best] ? i : best;
    const std::int32_t token = found.tokens[best];
    const float weight = found.weights[best];
    found.tokens[best] = found.tokens[rank], found.weights[best] = found.weights[rank];
    found.tokens[rank] = token, found.weights[rank] = weight / total;
  }
  return most;
}

void skip(Index uniforms, TwisterState& state) { Twister(state).skip_uniforms(uniforms); }

}  // namespace

extern const SamplingKernels sampling = {draw, argmax, likeliest, skip};

}  // namespace kvpass::KVPASS_VARIANT
