// Runs a MatmulCall by the best of its candidates.
#include <algorithm>
#include <bit>

#include "runtime/framework_gemm.h"
#include "runtime/runner.h"
#include "runtime/staggered_gemm.h"
#include "support/text.h"

namespace ferrite {
namespace {

constexpr size_t kMostRememberedProblems = 8192;
// A corner of a larger product runs at the same pace on the host, whose launches take long.
constexpr int64_t kMostTimedRows = 512, kMostTimedColumns = 2048;
constexpr TuningRules kHostRules{.launches = 2};

using Algorithms = std::vector<std::shared_ptr<const GemmAlgorithm>>;

// Asking the library takes longer than a launch, so layers share its answers.
Algorithms algorithms_for(const std::shared_ptr<Backend>& backend, const GemmProblem& problem,
                          int most, bool is_staggered) {
  using Key = std::tuple<std::shared_ptr<Backend>, GemmProblem, int, bool>;
  static std::mutex mutex;
  static auto& known = *new std::map<Key, Algorithms>;  // the library may be gone before statics
  const Key key{backend, problem, most, is_staggered};
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  Algorithms algorithms = is_staggered && can_stagger(problem)
                              ? staggered_algorithms(*backend, problem, most)
                              : backend->gemm_library()->algorithms(problem, most);
  const std::scoped_lock lock(mutex);
  if (known.size() >= kMostRememberedProblems) known.clear();
  return known.emplace(key, std::move(algorithms)).first->second;
}

// A smaller, dense problem within the memory of one that oneDNN serves.
GemmProblem corner_of(GemmProblem problem) {
  const bool b_is_row_major = problem.b[2] == 1 && problem.b[1] == problem.n;
  problem.m = std::min(problem.m, kMostTimedRows);
  problem.n = problem.result_stride = std::min(problem.n, kMostTimedColumns);
  if (b_is_row_major) problem.b[1] = problem.n;
  return problem;
}

class MatmulRunner final : public Runner {
 public:
  MatmulRunner(const MatmulCall& call, const RunnerContext& context)
      : call_(call),
        runtime_(runtime_for(context.devices, call.result.device)),
        choices_(context.choices),
        epilogue_(call.epilogue ? make_runner(call.epilogue->kernel, context) : nullptr),
        bias_(call.bias ? &*call.bias : nullptr),
        has_library_(call.uses_library && runtime_.backend->gemm_library() != nullptr) {
    if (call.epilogue) bias_ = &call.epilogue->bias;
  }

  void run(Frame& frame) const override {
    const Situation situation = situation_in(frame);
    std::unique_lock lock(mutex_);
    std::shared_ptr<const Method> method = situation == latest_situation_ ? latest_ : nullptr;
    lock.unlock();
    if (!method) method = choose(situation, frame);
    if (const Object result = launch(*method, situation.problem, frame))
      frame.adopt(call_.result.buffer, result);
  }

 private:
  enum class Route : uint8_t {
    Library,     // the backend's
    HostSearch,  // BLAS or oneDNN
    Onednn,
    Aten,
  };

  // All that decides a launch's method.
  struct Situation {
    GemmProblem problem;
    Route route = Route::Aten;
    bool operator==(const Situation&) const = default;
  };

  // One of the two computes the product.
  struct Method {
    std::string name;
    std::shared_ptr<const GemmAlgorithm> algorithm{};
    FrameworkGemm gemm = nullptr;
    bool is_unfused = false;  // the epilogue's kernel follows, and adds the bias
  };

  Situation situation_in(Frame& frame) const {
    GemmProblem problem = gemm_problem_of(call_.a, call_.b, frame.symbols());
    problem.has_bias = bias_ != nullptr;
    problem.allows_tf32 = call_.allows_tf32;
    if (std::min({problem.batch, problem.m, problem.n, problem.k}) == 0) return {problem};
    // The library's algorithms are chosen and remembered for the whole chip.
    if (has_library_ && !runtime_.backend->is_partitioned(frame.stream(runtime_.device))) {
      int64_t bits = GemmProblem::kMostAlignment;
      for (const Tensor* operand : {&call_.a, &call_.b, bias_, &call_.result}) {
        if (operand != nullptr) bits |= std::bit_cast<int64_t>(frame.data(*operand));
      }
      problem.alignment = bits & -bits;
      return {problem, Route::Library};
    }
    if (!call_.uses_onednn || !frame.flag(Flag::Onednn) || !onednn_serves(problem))
      return {problem};
    if (frame.flag(Flag::OnednnFullPrecision)) return {problem, Route::HostSearch};
    // Each kind of call has its own flag for rounding to fewer bits.
    return {problem, call_.convolves ? Route::Onednn : Route::Aten};
  }

  // The likeliest to be fastest comes first.
  std::vector<Method> methods_for(const Situation& situation) const {
    std::vector<Method> methods;
    if (situation.route == Route::Library) {
      const int most = std::max(call_.timed_algorithms, 1);
      for (const auto& algorithm :
           algorithms_for(runtime_.backend, situation.problem, most, call_.is_staggered)) {
        methods.push_back({cat("algorithm ", methods.size()), algorithm});
      }
    }
    if (situation.route == Route::Onednn) methods.push_back({"onednn", {}, gemm_by_onednn});
    if (methods.empty()) methods.push_back({"aten", {}, gemm_by_aten});
    if (situation.route == Route::HostSearch) {
      methods.push_back({"transposed", {}, gemm_transposed});
      methods.push_back({"onednn", {}, gemm_by_onednn});
    }
    return methods;
  }

  // The fused methods, and where they are timed, the product and its epilogue apart.
  std::vector<Method> candidates_for(const Situation& situation, bool is_timed_whole) const {
    std::vector<Method> methods = methods_for(situation);
    if (!epilogue_ || !is_timed_whole) return methods;
    Situation bare = situation;
    bare.problem.has_bias = false;
    for (Method& method : methods_for(bare)) {
      method.name += ", unfused";
      method.is_unfused = true;
      methods.push_back(std::move(method));
    }
    return methods;
  }

  // Candidates are timed on the real operands, which they only read.
  std::shared_ptr<const Method> choose(const Situation& situation, Frame& frame) const {
    const bool is_on_host = situation.route == Route::HostSearch;
    const bool is_timed =
        is_on_host || (situation.route == Route::Library && call_.timed_algorithms > 0);
    const GemmProblem timed = is_on_host ? corner_of(situation.problem) : situation.problem;
    const std::vector<Method> methods =
        candidates_for(situation, is_timed && timed == situation.problem);
    std::vector<Candidate> candidates;
    candidates.reserve(methods.size());
    for (const Method& method : methods)
      candidates.push_back({method.name, [&] { launch(method, timed, frame); }});
    const std::optional<int> chosen =
        is_timed ? choices_.choose(runtime_, key_of(situation, methods.size()), candidates,
                                   is_on_host ? kHostRules : TuningRules{},
                                   frame.stream(runtime_.device), frame.host(runtime_.device))
                 : 0;
    auto method = std::make_shared<const Method>(methods[chosen.value_or(0)]);
    if (chosen) {
      const std::scoped_lock lock(mutex_);
      latest_situation_ = situation;
      latest_ = method;
    }
    return method;
  }

  std::string key_of(const Situation& situation, size_t candidates) const {
    const std::string library = situation.route == Route::Library
                                    ? runtime_.backend->gemm_library()->fingerprint()
                                    : "BLAS and oneDNN";
    return cat(call_.is_staggered ? "staggered " : "", "matmul ", situation.problem, " among ",
               candidates, " of ", library);
  }

  // Returns a tensor that takes the result's place, if the method made one.
  Object launch(const Method& method, const GemmProblem& problem, Frame& frame) const {
    const Tensor* const bias = method.is_unfused ? nullptr : bias_;
    Object made;
    if (method.algorithm) {
      const int64_t bytes = method.algorithm->workspace_bytes();
      const std::shared_ptr<void> workspace =
          bytes > 0 ? frame.host(runtime_.device).allocate(bytes) : nullptr;
      method.algorithm->launch(
          {frame.data(call_.a), frame.data(call_.b), bias != nullptr ? frame.data(*bias) : nullptr,
           frame.data(call_.result), workspace.get()},
          frame.stream(runtime_.device));
    } else {
      made = method.gemm(problem, {call_.a, call_.b, bias, call_.result}, frame);
    }
    if (!method.is_unfused) return made;
    if (made) frame.adopt(call_.result.buffer, made);
    epilogue_->run(frame);
    return nullptr;
  }

  const MatmulCall& call_;
  const DeviceRuntime& runtime_;
  Choices& choices_;
  std::unique_ptr<Runner> epilogue_;
  const Tensor* bias_;  // the call's or its epilogue's
  bool has_library_;

  mutable std::mutex mutex_;
  mutable Situation latest_situation_;
  mutable std::shared_ptr<const Method> latest_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const MatmulCall& call, const RunnerContext& context) {
  return std::make_unique<MatmulRunner>(call, context);
}

}  // namespace ferrite
