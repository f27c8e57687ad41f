#include "executor.h"

#include <algorithm>
#include <chrono>

#include "ops/resolver.h"

namespace kvpass {
namespace {

constexpr Index kMaxVars = 1 << 20;
constexpr Index kPage = 4096;

Index whole_pages(Index bytes) { return (bytes + kPage - 1) / kPage * kPage; }

}  // namespace

void Executor::append(Instruction instruction, bool on_wanted) {
  program_.push_back({std::move(instruction), on_wanted});
}

void Executor::bind(Index var, const Var& matrix) {
  require(var >= 0 && var < kMaxVars, "a var is out of range");
  if (var >= Index(variables_.size())) variables_.resize(var + 1);
  variables_[var] = matrix;
}

void Executor::unbind() { variables_.clear(); }

void Executor::clear() {
  program_.clear();
  unbind();
}

char* Executor::reserve_scratch(Index bytes) {
  if (!scratch_ || bytes > scratch_bytes_) {
    scratch_.reset();
    scratch_.reset(new char[bytes + kPage]);
    scratch_bytes_ = bytes;
  }
  return scratch_.get() + (kPage - reinterpret_cast<std::uintptr_t>(scratch_.get()) % kPage);
}

std::vector<double> Executor::run(Index first, Index last, const Step& step, int threads, bool timed) {
  require(0 <= first && first <= last && last <= Index(program_.size()), "no such range of instructions");
  Team::check_size(threads);
  const auto rows_of = [&](const Entry& entry) -> Index {
    return entry.on_wanted ? step.wanted.size() : step.token_ids.size();
  };

  const auto linear_of = [&](const Entry& entry) {
    return rows_of(entry) ? std::get_if<Linear>(std::get_if<ProductsOp>(&entry.instruction)) : nullptr;
  };

  Scratch most;
  for (Index i = first; i < last; ++i) {
    Entry& entry = program_[i];
    if (rows_of(entry) == 0) continue;
    std::visit([&](auto& op) { resolve(op, Resolver(variables_, step, rows_of(entry))); }, entry.instruction);
    const Scratch needed = variant_.scratch(entry.instruction, step, rows_of(entry), threads);
    most = {std::max(most.shared, whole_pages(needed.shared)), std::max(most.own, whole_pages(needed.own))};
  }
  char* scratch = reserve_scratch(most.shared + threads * most.own);

  using Clock = std::chrono::steady_clock;
  std::vector<double> seconds(timed ? last - first : 0);
  Team::run(threads, [&](Team& team, int thread) {
    Worker worker{team, thread, scratch, scratch + most.shared + thread * most.own};
    const bool keeps_time = timed && thread == 0;
    Index next = first;  // the linear that the worker reads ahead for
    for (Index i = first; i < last; ++i) {
      const Entry& entry = program_[i];
      if (rows_of(entry) == 0) continue;
      const auto start = keeps_time ? Clock::now() : Clock::time_point();
      variant_.run(entry.instruction, step, rows_of(entry), worker);
      if (next <= i) {
        for (next = i + 1; next < last && !linear_of(program_[next]);) ++next;
        worker.ahead = {};
        if (next < last) variant_.aim(*linear_of(program_[next]), rows_of(program_[next]), worker);
      }
      team.barrier(worker.ahead);
      if (keeps_time) seconds[i - first] = std::chrono::duration<double>(Clock::now() - start).count();
    }
  });
  return seconds;
}

}  // namespace kvpass
