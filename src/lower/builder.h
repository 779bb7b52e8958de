#pragma once

#include <functional>
#include <map>

#include "lower/lower.h"
#include "lower/point.h"
#include "support/options.h"

namespace ferrite {

// Thrown by a lowering that cannot handle its arguments; the operator then runs through PyTorch.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Formula = std::function<Scalar(Point&)>;

// What lowerings of different nodes share.
struct LoweringState {
  const Graph& graph;
  const Options& options;
  ReasonToDecline reason_to_decline{};
  Program program{};
  std::vector<bool> defined{};           // by buffer: dense, and filled by one map and nothing else
  std::map<BufferId, double> sources{};  // of such a map: the stored elements that it is made from
  std::vector<Tensor> seeds{};           // one a device
  int64_t check_tags = 0;                // how many have been handed out

  Tensor add_buffer(Buffer buffer);
};

// Lowers one node: gives its arguments, and adds the steps that make its results.
class Builder {
 public:
  Builder(LoweringState& state, int origin);

  const Node& node() const { return node_; }
  const Graph& graph() const { return state_.graph; }
  const Options& options() const { return state_.options; }
  const Device& device() const { return device_; }
  // Whether the option `enable` names the operator, which is then generated wherever it can be.
  bool is_enabled() const { return options().enabled.contains(node_.short_name()); }
  bool lowers_as_for_cuda() const { return device_.type == "cuda" || is_enabled(); }

  bool has(std::string_view name) const { return !node_[name].is_none(); }
  bool is_tensor(std::string_view name) const;
  Tensor tensor(std::string_view name) const { return tensor(node_[name]); }
  Tensor tensor(const Argument& argument) const;
  // The node that made a tensor argument, unless it has been changed since; else null.
  const Node* producer(std::string_view name) const;
  const Argument::List& list(std::string_view name) const;
  Expr size(std::string_view name) const;
  Shape sizes(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  // An absent list is empty, and a lone integer is a list of one.
  std::vector<int64_t> integers(std::string_view name) const;
  bool flag(std::string_view name) const;
  std::string text(std::string_view name) const;
  // A dimension of a tensor of this rank, counted from the front.
  int dim(std::string_view name, int rank) const;

  // Eager's preconditions on sizes. One that cannot hold leaves the operator to PyTorch, which
  // raises its own error. One that depends on symbols is checked at run time.
  void require(SizeCheck check);
  void require_shape(std::string_view name, const Shape& sizes, const Shape& expected);
  void require_broadcast(const Tensor& tensor, const Shape& sizes);
  // Adds the run-time checks to the program, once the lowering has succeeded.
  void commit_size_checks();

  bool wants(int result) const;
  const TensorType& result_type(int result = 0) const;
  void set_result(int result, const Tensor& tensor);
  // Sets a result to the formula's value at each of its elements.
  Tensor define(int result, const Formula& formula);
  Tensor define(const Formula& formula) { return define(0, formula); }

  // Allocates a tensor, which is contiguous unless a layout is given.
  Tensor allocate(const TensorType& type);
  Tensor allocate(DType dtype, const Shape& sizes);
  // For a tensor that several scatters fill, each element once.
  Tensor allocate_for_pieces(const TensorType& type);
  Tensor map(const TensorType& type, const Formula& formula);
  Tensor map(DType dtype, const Shape& sizes, const Formula& formula);
  // As `map`, for a tensor that `scatter` will then write to.
  Tensor initial(const TensorType& type, const Formula& formula);

  // A nest over `sizes`, in which the `inner` dimensions may be reduced or scanned.
  Step* loop(const Shape& sizes, const std::vector<int>& inner,
             const std::function<void(Point&)>& body);
  Step* scatter(const Shape& sizes, const std::function<void(Point&)>& body);

  // Takes back the steps that `add_steps` adds if the target declines one, and returns its reason.
  std::optional<std::string> attempt(const std::function<void()>& add_steps);

  // A constant as a symbol whose value is passed at run time, so that nests which differ only in it
  // share a kernel. Any other size stays as it is.
  Expr hidden(const Expr& size, int64_t least = 0);

  // About how many stored elements a tensor is computed from: few, for a map of broadcasts.
  double source_elements(BufferId buffer) const;

  // Makes readers of a half tensor see its rounding even where it is never stored.
  void keep_rounding(const Tensor& tensor);

  // Has a map stored, where it would be too costly to compute in each of the lowering's reads.
  void keep_stored(const Tensor& tensor) { state_.defined[tensor.buffer] = false; }

  // A uniform draw in [0, 1) for each element of a result, independent of all other draws.
  Formula uniform_draws(int result = 0);

  // Null unless one map fills the buffer.
  const TensorType* layout_if_defined(BufferId buffer) const;

  // Only `Point` calls these.
  Argument item_of(const Tensor& host_scalar);
  int64_t new_check_tag();
  // How a message names a dimension of a tensor, if it is one of the node's arguments.
  std::string describe(const Tensor& tensor, int dim) const;

 private:
  Tensor bookkeeping_call(const std::string& op, std::vector<Argument> arguments, Buffer result);

  LoweringState& state_;
  const Node& node_;
  int origin_;
  Device device_;
  bool relaxed_ = false;
  int streams_ = 0;  // of random numbers
  std::map<std::pair<BufferId, std::string>, Argument> items_;
  std::vector<SizeCheck> size_checks_;
};

int wrapped_dim(int64_t dim, int rank);

}  // namespace ferrite
