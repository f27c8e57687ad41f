// torch draws the token with the largest weight / noise, and spends its time on noise for tokens that have no
// weight. This is built once, on the generic vectors, so a seed draws the same on every instruction set.
#include "sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#define KVPASS_VARIANT sampling
#include "simd/generic.h"
// After the vector layer.
#include "kernels/activations.h"

namespace kvpass {
namespace sampling {
namespace {

// Scores are searched in runs, of which most are passed over by their largest.
constexpr Index kRun = 64;
constexpr float kInfinity = __builtin_inff();

struct Candidate {
  Index token;
  float score, weight;
};

class Row {
 public:
  Row(const float* scores, Index size, float temperature)
      : scores_(scores), size_(size), temperature_(temperature), tops_((size + kRun - 1) / kRun) {
    Ints is_nan{};
    for (Index run = 0; run < Index(tops_.size()); ++run) {
      Vec tops[4] = {splat(-kInfinity), splat(-kInfinity), splat(-kInfinity), splat(-kInfinity)};
      KVPASS_UNROLL for (int i = 0; i < kRun / kLanes; ++i) {
        const Vec x = at(run * kRun + i * kLanes);
        is_nan |= x != x;
        tops[i % 4] = larger(x, tops[i % 4]);
      }
      tops_[run] = largest_lane(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
    }
    top_ = *std::max_element(tops_.begin(), tops_.end());
    is_valid_ = std::isfinite(top_) && !(is_nan[0] | is_nan[1] | is_nan[2] | is_nan[3]);
  }

  bool is_valid() const { return is_valid_; }

  // The likeliest token's is 1.
  Vec weights_at(Index token) const { return exp((at(token) - top_) / temperature_); }

  double total_weight() const {
    double total = 0;
    for (Index first = 0; first < size_; first += kRun) {
      Vec sum{};
      for (Index token = first; token < first + kRun; token += kLanes) sum += weights_at(token);
      total += sum_lanes(sum);
    }
    return total;
  }

  // A score that at least `count` tokens reach.
  float floor_of(Index count) const {
    if (count > Index(tops_.size())) return -kInfinity;
    std::vector<float> tops = tops_;
    std::nth_element(tops.begin(), tops.begin() + (count - 1), tops.end(), std::greater<>());
    return tops[count - 1];
  }

  // The score of a token that is e^depth times less likely than the likeliest.
  float score_at(float depth) const { return top_ - depth * temperature_; }

  std::vector<Candidate> from(float floor) const {
    std::vector<Candidate> found;
    for (Index run = 0; run < Index(tops_.size()); ++run) {
      if (tops_[run] < floor) continue;
      for (Index token = run * kRun; token < std::min(size_, (run + 1) * kRun); ++token) {
        const float score = scores_[token];
        if (score >= floor && score > -kInfinity) {
          found.push_back({token, score, exp(splat((score - top_) / temperature_))[0]});
        }
      }
    }
    return found;
  }

 private:
  KVPASS_INLINE Vec at(Index token) const {
    if (token + kLanes <= size_) return load(scores_ + token);
    Vec x = splat(-kInfinity);
    for (Index i = 0; token + i < size_; ++i) x[i] = scores_[token + i];
    return x;
  }

  const float* scores_;
  Index size_;
  float temperature_, top_;
  std::vector<float> tops_;
  bool is_valid_;
};

double weight_of(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// In the order of their tokens. Those that tie with the last that is kept are kept too.
std::vector<Candidate> survivors(const Row& row, const Truncation& cut) {
  std::vector<Candidate> kept;
  std::vector<Candidate> ranked;
  const auto rank = [&] {
    ranked = kept;
    std::sort(ranked.begin(), ranked.end(), [](auto& a, auto& b) { return a.score > b.score; });
  };
  const auto drop = [&](auto is_out) {
    kept.erase(std::remove_if(kept.begin(), kept.end(), is_out), kept.end());
  };

  double wanted = 0;
  if (cut.top_k) {
    kept = row.from(row.floor_of(cut.top_k));
    rank();
    const float least = ranked[std::min<Index>(cut.top_k, ranked.size()) - 1].score;
    drop([&](const Candidate& c) { return c.score < least; });
    wanted = cut.top_p * weight_of(kept);
  } else if (cut.top_p < 1) {
    wanted = cut.top_p * row.total_weight();
    // Below a depth of 87 every weight is 0.
    for (float depth = 4; depth < 200 && (kept.empty() || weight_of(kept) < wanted); depth *= 1.5f) {
      kept = row.from(row.score_at(depth));
    }
    rank();
  } else {
    kept = row.from(row.score_at(1 - std::log(cut.min_p)));
  }
  if (cut.top_p < 1) {
    auto last = ranked.begin();
    for (double sum = last->weight; sum < wanted && last + 1 != ranked.end();) sum += (++last)->weight;
    drop([&](const Candidate& c) { return c.score < last->score; });
  }
  drop([&](const Candidate& c) { return c.weight < cut.min_p; });
  return kept;
}

class Race {
 public:
  // Tokens enter in their order.
  void enter(Index token, float weight, double uniform) {
    // The noise is at least the uniform, so few need the logarithm.
    if (weight <= best_ * uniform) return;
    const double pace = weight / -std::log1p(-uniform);
    if (pace > best_) best_ = pace, winner_ = token;
  }

  Index winner() const { return winner_; }

 private:
  double best_ = 0;
  Index winner_ = 0;
};

}  // namespace
}  // namespace sampling

Index draw(const float* scores, Index size, const Truncation& truncation, Twister& twister) {
  using namespace sampling;
  Truncation cut = truncation;
  if (cut.top_k >= size) cut.top_k = 0;
  const Row row(scores, size, cut.temperature);
  if (!row.is_valid()) return -1;

  Race race;
  Index next = 0;
  if (cut.top_k || cut.top_p < 1 || cut.min_p > 0) {
    for (const Candidate& candidate : survivors(row, cut)) {
      twister.skip_uniforms(candidate.token - next);
      race.enter(candidate.token, candidate.weight, twister.uniform());
      next = candidate.token + 1;
    }
    twister.skip_uniforms(size - next);
    return race.winner();
  }
  while (next < size) {
    const Vec weights = row.weights_at(next);
    for (int i = 0; i < kLanes && next < size; ++i) race.enter(next++, weights[i], twister.uniform());
  }
  return race.winner();
}

}  // namespace kvpass
