// Runs a range of instructions in one parallel region. Not for two threads at once.
#pragma once

#include <memory>

#include "var.h"
#include "variant.h"

namespace kvpass {

class Executor {
 public:
  explicit Executor(const std::string& variant) : variant_(find_variant(variant)) {}

  // The instruction acts on the step's wanted rows if `on_wanted`, and otherwise on all its tokens.
  void append(Instruction instruction, bool on_wanted);
  void bind(Index var, const Var& matrix);
  // Forgets the instructions and variables, but keeps the scratch memory.
  void unbind();
  void clear();

  // Runs instructions [first, last), and returns the seconds that each took if `timed`.
  std::vector<double> run(Index first, Index last, const Step& step, int threads, bool timed);

 private:
  struct Entry {
    Instruction instruction;
    bool on_wanted;
  };

  char* reserve_scratch(Index bytes);

  const Variant& variant_;
  std::vector<Entry> program_;
  std::vector<Var> variables_;
  std::unique_ptr<char[]> scratch_;
  Index scratch_bytes_ = 0;
};

}  // namespace kvpass
