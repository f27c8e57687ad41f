// The Python face of the executor. Tensors arrive through DLPack, so nothing here links to torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "cores.h"
#include "executor.h"
#include "latch.h"
#include "ops/bindings.h"
#include "require.h"
#include "sampling.h"
#include "team.h"

namespace kvpass {
namespace {

using Tensor = nb::ndarray<nb::ndim<2>, nb::device::cpu>;

DType dtype_of(const Tensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, std::uint8_t bits) {
    return tensor.dtype() == nb::dlpack::dtype{std::uint8_t(code), bits, 1};
  };
  if (is(Code::Float, 32)) return DType::f32;
  if (is(Code::Float, 16)) return DType::f16;
  if (is(Code::UInt, 8)) return DType::u8;
  require(is(Code::Bfloat, 16), "a tensor must be fp32, bf16, fp16 or bytes");
  return DType::bf16;
}

Var var_of(const Tensor& tensor) {
  const Index rows = tensor.shape(0), columns = tensor.shape(1);
  require(rows <= kMaxSize && columns <= kMaxSize, "a tensor is too large");
  require(columns <= 1 || tensor.stride(1) == 1, "a tensor's rows must be contiguous");
  require(rows <= 1 || tensor.stride(0) >= columns, "a tensor's rows must not overlap");
  return {rows && columns ? tensor.data() : nullptr, dtype_of(tensor), rows, columns, tensor.stride(0), {}};
}

// Keeps bound tensors alive, and refuses any call made while a run has the GIL released.
class GuardedExecutor {
 public:
  explicit GuardedExecutor(const std::string& variant) : executor_(variant) {}

  void append(Instruction instruction, bool on_wanted) {
    Exclusive use(busy_);
    executor_.append(std::move(instruction), on_wanted);
  }

  void bind(Index var, const Tensor& tensor) { keep(var, var_of(tensor), tensor); }

  void bind_packed(Index var, const Tensor& bytes, const Packing& packing, Index first_row, Index rows) {
    keep(var, packed_var(var_of(bytes), packing, first_row, rows), bytes);
  }

  void unbind() {
    Exclusive use(busy_);
    executor_.unbind();
    owners_.clear();
  }

  void clear() {
    Exclusive use(busy_);
    executor_.clear();
    owners_.clear();
  }

  std::vector<double> run(Index first, Index last, const Step& step, int threads, bool timed) {
    Exclusive use(busy_);
    nb::gil_scoped_release released;
    return executor_.run(first, last, step, threads, timed);
  }

  // In a fork's child, where the thread of a run is gone.
  void abandon_run() { busy_ = false; }

 private:
  struct Exclusive {
    explicit Exclusive(std::atomic<bool>& flag) : busy(flag) {
      require(!busy.exchange(true), "the executor is in use by another thread");
    }
    ~Exclusive() { busy = false; }
    std::atomic<bool>& busy;
  };

  void keep(Index var, const Var& matrix, const Tensor& owner) {
    Exclusive use(busy_);
    executor_.bind(var, matrix);
    owners_[var] = owner;
  }

  Executor executor_;
  std::unordered_map<Index, Tensor> owners_;
  std::atomic<bool> busy_{false};
};

using Bytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// What `get_state` of torch's CPU generator begins with.
class GeneratorState {
 public:
  explicit GeneratorState(const Bytes& bytes) : bytes_(bytes.data()) {
    require(bytes.size() >= sizeof stored_, "that is not the state of a Mersenne Twister");
    std::memcpy(&stored_, bytes_, sizeof stored_);
    require(stored_.left >= 1 && stored_.left <= kWords + 1, "that is not the state of a Mersenne Twister");
    std::copy_n(stored_.words, kWords, twister.words);
    twister.used = kWords + 1 - stored_.left;
  }

  void write_back() {
    std::copy_n(twister.words, kWords, stored_.words);
    stored_.left = kWords + 1 - twister.used, stored_.next = twister.used;
    std::memcpy(bytes_, &stored_, sizeof stored_);
  }

  TwisterState twister;

 private:
  static constexpr int kWords = TwisterState::kWords;

  std::uint8_t* bytes_;
  struct {
    std::uint64_t seed;
    std::int32_t left, is_seeded;  // one more than the words that are left
    std::uint64_t next, words[kWords];
  } stored_;
};

// choose(scores, size, working memory) for each row. No token at all if a row has no distribution.
template <class Choose>
std::vector<Index> choose_tokens(const Tensor& scores, Choose choose) {
  const Var rows = var_of(scores);
  require(rows.dtype == DType::f32 && rows.columns > 0, "scores must be fp32, and not empty");
  thread_local std::vector<std::int32_t> tokens;
  thread_local std::vector<float> floats;
  const std::size_t room = std::max<std::size_t>(tokens.size(), rows.columns + kScoreRun);
  floats.resize(3 * room), tokens.resize(room);
  const Candidates found{tokens.data(), &floats[0], &floats[room], &floats[2 * room]};

  std::vector<Index> chosen;
  for (Index i = 0; i < rows.rows; ++i) {
    chosen.push_back(choose(static_cast<const float*>(rows.data) + i * rows.stride, rows.columns, found));
    if (chosen.back() < 0) return {};
  }
  return chosen;
}

std::vector<Index> argmax_rows(const std::string& variant, const Tensor& scores) {
  return choose_tokens(scores, find_sampling(variant).argmax);
}

// For each row, a dict from token to probability.
nb::list likeliest_rows(const std::string& variant, const Tensor& scores, Index most, float least) {
  require(most > 0, "a count is out of range");
  const SamplingKernels& kernels = find_sampling(variant);
  // No Python object is made in the loop, as that may run code that uses this thread's Candidates.
  std::vector<Index> tokens;
  std::vector<float> weights;
  const auto ends = choose_tokens(scores, [&](const float* row, Index size, const Candidates& found) {
    for (Index i = 0, count = kernels.likeliest(row, size, most, found); i < count; ++i) {
      if (found.weights[i] > least) tokens.push_back(found.tokens[i]), weights.push_back(found.weights[i]);
    }
    return Index(tokens.size());
  });
  nb::list rows;
  for (Index row = 0, i = 0; row < Index(ends.size()); ++row) {
    nb::dict own;
    for (; i < ends[row]; ++i) own[nb::int_(tokens[i])] = weights[i];
    rows.append(own);
  }
  return rows;
}

std::vector<Index> draw_rows(const std::string& variant, const Tensor& scores, double temperature,
                             Index top_k, double top_p, double min_p, const Bytes& state) {
  require(temperature > 1e-30 && temperature < 1e30, "a temperature is out of range");
  require(top_k >= 0 && top_p >= 0 && min_p >= 0 && min_p <= 1, "a truncation is out of range");
  const SamplingKernels& kernels = find_sampling(variant);
  GeneratorState generator(state);
  const auto drawn = choose_tokens(scores, [&](const float* row, Index size, const Candidates& found) {
    return kernels.draw(row, size, {temperature, top_k, top_p, min_p}, generator.twister, found);
  });
  if (!drawn.empty()) generator.write_back();
  return drawn;
}

void skip_draws(const std::string& variant, Index rows, Index vocabulary, const Bytes& state) {
  require(rows >= 0 && rows <= kMaxSize && vocabulary > 0 && vocabulary <= kMaxSize,
          "a size is out of range");
  GeneratorState generator(state);
  find_sampling(variant).skip(rows * vocabulary, generator.twister);
  if (rows) generator.write_back();
}

void define_instructions(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("identity", Activation::identity)
      .value("relu", Activation::relu)
      .value("relu_squared", Activation::relu_squared)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("sigmoid", Activation::sigmoid)
      .value("tanh", Activation::tanh);
  nb::class_<O>(m, "Operand")
      .def(nb::init<>())
      .def(nb::init<Index, Index, Index>(), "var"_a, "offset"_a, "width"_a);
  define_products(m);
  define_rowwise(m);
  define_attention(m);
  define_recurrent(m);
}

// By address alone, so that it reads none of the objects.
bool same_objects(const nb::list& first, const nb::list& second) {
  if (first.size() != second.size()) return false;
  for (Index i = 0; i < Index(first.size()); ++i) {
    if (PyList_GetItem(first.ptr(), i) != PyList_GetItem(second.ptr(), i)) return false;
  }
  return true;
}

}  // namespace
}  // namespace kvpass

NB_MODULE(_native, m) {
  using namespace kvpass;
  using Tables = std::vector<Indices>;
  using Visits = std::vector<std::vector<Visit>>;

  // A model that is still alive when the interpreter exits is no leak.
  nb::set_leak_warnings(false);
  m.attr("BLOCK_SIZE") = kBlockSize;
  m.def("supported_variants", &supported_variants);
  nb::class_<VariantStatus>(m, "VariantStatus")
      .def_ro("name", &VariantStatus::name)
      .def_ro("unit", &VariantStatus::unit)
      .def_ro("base", &VariantStatus::base)
      .def_ro("has_unit", &VariantStatus::has_unit)
      .def_ro("obstacle", &VariantStatus::obstacle);
  m.def("variant_statuses", &variant_statuses, nb::rv_policy::copy);
  m.def("same_objects", &same_objects, "first"_a, "second"_a);
  m.def("allowed_cpus", &allowed_cpus);
  m.def("seconds_without_a_core", &seconds_without_a_core, "threads"_a,
        nb::call_guard<nb::gil_scoped_release>());
  m.def("set_openmp_threads", &set_openmp_threads, "threads"_a);
  m.def("end_idle_threads", &Team::end_idle_threads);
  m.def("draw", &draw_rows, "variant"_a, "scores"_a.noconvert(), "temperature"_a, "top_k"_a, "top_p"_a,
        "min_p"_a, "state"_a.noconvert());
  m.def("argmax", &argmax_rows, "variant"_a, "scores"_a.noconvert());
  m.def("likeliest", &likeliest_rows, "variant"_a, "scores"_a.noconvert(), "most"_a, "least"_a);
  m.def("skip_draws", &skip_draws, "variant"_a, "rows"_a, "vocabulary"_a, "state"_a.noconvert());
  define_instructions(m);
  nb::class_<Step>(m, "Step").def(nb::init<Indices, Indices, Indices, Tables, Indices, Tables, Indices,
                                           Indices, Visits, Indices, Indices>(),
                                  "token_ids"_a, "positions"_a, "lengths"_a, "blocks"_a, "wanted"_a,
                                  "sealed_blocks"_a, "parents"_a, "table_rows"_a, "visits"_a, "logs"_a,
                                  "horizons"_a);
  nb::class_<Latch>(m, "Latch")
      .def(nb::init<>())
      .def("open", &Latch::open)
      .def("wait", &Latch::wait, "threads"_a, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<GuardedExecutor>(m, "Executor")
      .def(nb::init<std::string>(), "variant"_a)
      .def("append", &GuardedExecutor::append, "instruction"_a, "on_wanted"_a = false)
      .def("bind", &GuardedExecutor::bind, "var"_a, "tensor"_a.noconvert())
      .def("bind_packed", &GuardedExecutor::bind_packed, "var"_a, "bytes"_a.noconvert(), "packing"_a,
           "first_row"_a, "rows"_a)
      .def("abandon_run", &GuardedExecutor::abandon_run)
      .def("unbind", &GuardedExecutor::unbind)
      .def("clear", &GuardedExecutor::clear)
      .def("run", &GuardedExecutor::run, "first"_a, "last"_a, "step"_a, "threads"_a, "timed"_a = false);
}
