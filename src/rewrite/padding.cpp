#include "rewrite/padding.h"

#include "graph/layout.h"
#include "rewrite/editor.h"
#include "support/text.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

constexpr int64_t kAlignment = 8;  // elements
// In seconds, on a data-centre GPU.
constexpr double kLostPerUnalignedProduct = 6e-15, kPerCopiedElement = 1.2e-12, kLaunches = 8e-6;

Expr aligned(const Expr& size) {
  return size.is_constant() ? ceil_div(size, kAlignment) * kAlignment : size;
}

bool is_transposed(const TensorType& matrix) { return matrix.strides[1] != 1; }

TensorType transposed(TensorType matrix) {
  std::swap(matrix.sizes[0], matrix.sizes[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

class Padder {
 public:
  Padder(Graph& graph, const Outlook& outlook) : editor_(graph), outlook_(outlook) {}

  int run() {
    int count = 0;
    editor_.edit([&](Node& node) {
      if (pad(node)) {
        ++count;
      } else {
        editor_.keep(std::move(node));
      }
    });
    return count;
  }

 private:
  bool pad(Node& node) {
    const bool has_bias = node.op == "aten.addmm.default";
    if (!has_bias && node.op != "aten.mm.default") return false;
    const std::vector<ValueId> operands = references_in(node.arguments);
    const ValueId result = node.results[0];
    if (operands.size() != (has_bias ? 3 : 2) || !editor_.has_type(result)) return false;
    for (const ValueId id : operands) {
      if (!editor_.has_type(id) || editor_.is_mutated(id)) return false;
    }
    const size_t first = has_bias ? 1 : 0;
    const TensorType a = editor_.type(operands[first]);
    const TensorType b = editor_.type(operands[first + 1]);
    const TensorType whole = editor_.type(result);
    if (!is_half(whole.dtype) || !outlook_.has_tensor_cores(whole.device)) return false;
    if (has_bias && editor_.type(operands[0]).sizes != Shape{whole.sizes[1]}) return false;
    if (outlook_.is_staggered(a, b)) return false;

    // Only an extent along which some matrix is contiguous matters.
    const Expr m = is_transposed(a) ? aligned(a.sizes[0]) : a.sizes[0];
    const Expr k = !is_transposed(a) || is_transposed(b) ? aligned(a.sizes[1]) : a.sizes[1];
    const Expr n = aligned(b.sizes[1]);
    double copied = 0;
    for (const auto& [matrix, sizes] : {std::pair{a, Shape{m, k}}, {b, {k, n}}, {whole, {m, n}}}) {
      if (matrix.sizes != sizes) copied += nominal(matrix.elements());
    }
    const double gain = kLostPerUnalignedProduct * nominal(m) * nominal(k) * nominal(n);
    if (copied == 0 || gain < kPerCopiedElement * copied + kLaunches) return false;

    if (has_bias) node.arguments[0] = reference(padded(operands[0], {n}));
    node.arguments[first] = reference(padded_matrix(operands[first], m, k));
    node.arguments[first + 1] = reference(padded_matrix(operands[first + 1], k, n));
    const TensorType wide{whole.dtype, whole.device, {m, n}, {n, 1}};
    const ValueId product = wide.sizes == whole.sizes ? result : editor_.new_value(wide);
    node.results = {product};
    editor_.keep(std::move(node));
    if (product != result) editor_.copy(editor_.view(product, whole.sizes, wide.strides), result);
    return true;
  }

  // A backward multiplies by a matrix and by its transpose, which share one copy.
  ValueId padded_matrix(ValueId id, const Expr& rows, const Expr& columns) {
    const TensorType type = editor_.type(id);
    if (type.sizes == Shape{rows, columns}) return id;
    if (!is_transposed(type)) return padded(id, {rows, columns});
    const TensorType upright = transposed(type);
    const ValueId copy = padded(editor_.view(id, upright.sizes, upright.strides), {columns, rows});
    return editor_.view(copy, {rows, columns}, {1, rows});
  }

  ValueId padded(ValueId id, const Shape& sizes) {
    TensorType type = editor_.type(id);
    if (type.sizes == sizes) return id;
    ValueId root = id;
    while (editor_.is_view(root)) {
      root = editor_.graph().values[root].aliased;
      type.offset = type.offset + editor_.type(root).offset;
    }
    const auto [known, is_new] = copies_.try_emplace(cat(root, " ", type, " ", join(sizes)));
    if (!is_new) return known->second;
    Shape amounts;
    for (int dim = type.rank(); dim-- > 0;)
      amounts.insert(amounts.end(), {0, sizes[dim] - type.sizes[dim]});
    const ValueId result =
        editor_.new_value({type.dtype, type.device, sizes, contiguous_strides(sizes)});
    return known->second = editor_.call(
               "aten.constant_pad_nd.default",
               {{"self", reference(id)}, {"pad", list_of(amounts)}, {"value", {Expr(0)}}}, result);
  }

  Editor editor_;
  const Outlook& outlook_;
  std::map<std::string, ValueId> copies_;
};

}  // namespace

int pad_matmuls(Graph& graph, const Outlook& outlook) { return Padder(graph, outlook).run(); }

}  // namespace ferrite
