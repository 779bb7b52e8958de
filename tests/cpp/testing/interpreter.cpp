#include "testing/interpreter.h"

#include <algorithm>
#include <cmath>

#include "ir/attention_nest.h"
#include "support/error.h"
#include "support/integer.h"
#include "testing/scalars.h"

namespace ferrite::testing {
namespace {

class Interpreter {
 public:
  Interpreter(const LoopNest& nest, std::span<const int64_t> symbols,
              std::span<void* const> buffers, bool report_faults)
      : nest_(nest),
        body_(nest.body),
        symbols_(symbols),
        buffers_(buffers),
        report_faults_(report_faults),
        placements_(place(nest)),
        rows_(evaluate(product(nest.outer()), symbols)),
        columns_(evaluate(product(nest.inner()), symbols)),
        slices_(evaluate(nest.slices, symbols)),
        point_(nest.rank() + 1),
        values_(body_.size()),
        states_(body_.size()),
        column_sums_(body_.size()),
        reach_(buffers.size()) {
    for (const Expr& extent : nest.extents) extents_.push_back(evaluate(extent, symbols));
    for (const Placement& placement : placements_) passes_ = std::max(passes_, placement.pass);
  }

  std::vector<int64_t> run() {
    for (point_.back() = 0; point_.back() < slices_; ++point_.back()) {
      for (OpId id = 0; id < body_.size(); ++id) {
        if (body_[id].kind == OpKind::ColumnSum) column_sums_[id].assign(columns_, {});
      }
      for (int64_t row = 0; row < rows_; ++row) {
        if (!is_mine(Slicing::Outer, row)) continue;
        move_to(row, 0, nest_.outer_rank);
        if (is_attention(nest_)) {
          attend();
          continue;
        }
        for (int pass = 0; pass <= passes_; ++pass) sweep(pass);
      }
      finish_columns();
    }
    // Only now, so that every load has seen the value before the store.
    for (const auto& [op, offset, value] : stores_) {
      write_element(op->stored, buffers_[op->ref], offset, value);
    }
    return reach_;
  }

 private:
  struct PendingStore {
    const Op* op;
    int64_t offset;
    Scalar value;
  };

  bool is_mine(Slicing dealt, int64_t position) const {
    return nest_.slicing != dealt || position % slices_ == point_.back();
  }

  void move_to(int64_t position, int first_axis, int end_axis) {
    for (int axis = end_axis; axis-- > first_axis; position /= extents_[axis]) {
      point_[axis] = position % extents_[axis];
    }
  }

  void sweep(int pass) {
    for (OpId id = 0; id < body_.size(); ++id) {
      const Op& op = body_[id];
      if (op.kind == OpKind::Scan ||
          (op.kind == OpKind::Reduce && placements_[id].pass == pass + 1)) {
        states_[id] = identity_of(op.reducer(), op.dtype);
      }
      if (placements_[id].level == Level::Row && placements_[id].pass == pass) execute(id);
    }
    for (column_ = 0; column_ < columns_; ++column_) {
      if (!is_mine(Slicing::Inner, column_)) continue;
      move_to(column_, nest_.outer_rank, nest_.rank());
      for (OpId id = 0; id < body_.size(); ++id) visit_element(id, pass);
    }
  }

  void visit_element(OpId id, int pass) {
    const Op& op = body_[id];
    const Placement& place = placements_[id];
    if (op.kind == OpKind::Reduce && place.pass == pass + 1) {
      states_[id] = merged(op.reducer(), op.dtype, states_[id], operands(op));
    } else if (op.kind == OpKind::ColumnSum && place.pass == pass) {
      State& sum = column_sums_[id][column_];
      sum = merged(Reducer::Sum, op.dtype, sum, operands(op));
    } else if (place.level == Level::Element) {
      if (op.writes() ? place.pass == pass : place.pass <= pass) execute(id);
    }
  }

  // Executes `roots` and what they need, down to the values that `known` and its parts have.
  void execute_all(const std::vector<OpId>& roots, OpId known) {
    const auto is_known = [&](OpId id) { return id == known || body_[id].kind == OpKind::Part; };
    const std::vector<bool> needed = needed_by(body_, roots, is_known);
    for (OpId id = 0; id < body_.size(); ++id) {
      if (needed[id] && !is_known(id)) execute(id);
    }
  }

  void attend() {
    const AttentionNest form(nest_);
    int64_t &key = point_[form.key_axis], &element = point_[form.depth_axis];
    std::vector<std::pair<double, double>> terms;
    double greatest = -HUGE_VAL, weights = 0, sum = 0;
    for (key = 0; key < extents_[form.key_axis]; ++key) {
      values_[form.product] = {};
      for (element = 0; element < extents_[form.depth_axis]; ++element) {
        execute_all({form.query, form.key}, kNoOp);
        values_[form.product].real += values_[form.query].real * values_[form.key].real;
      }
      execute_all({form.score, form.value}, form.product);
      terms.emplace_back(values_[form.score].real, values_[form.value].real);
      greatest = std::max(greatest, terms.back().first);
    }
    for (const auto& [score, value] : terms) {
      const double weight = score == -HUGE_VAL ? 0 : std::exp(score - greatest);
      weights += weight;
      sum += weight * value;
    }
    values_[form.attend].real = sum;
    for (OpId id = form.attend; id < body_.size(); ++id) {
      if (body_[id].kind == OpKind::Part)
        values_[id].real = body_[id].ref == kGreatestScore ? greatest : weights;
    }
    execute_all(writes_of(body_), form.attend);
  }

  void finish_columns() {
    std::vector<OpId> writes = writes_of(body_);
    std::erase_if(writes, [&](OpId id) { return placements_[id].level != Level::Column; });
    if (writes.empty()) return;
    const std::vector<bool> needed =
        needed_by(body_, writes, [&](OpId id) { return body_[id].kind == OpKind::ColumnSum; });
    for (column_ = 0; column_ < columns_; ++column_) {
      move_to(column_, nest_.outer_rank, nest_.rank());
      for (OpId id = 0; id < body_.size(); ++id) {
        if (needed[id]) execute(id);
      }
    }
  }

  State operands(const Op& op) const {
    State state{};
    for (size_t i = 0; i < state.size(); ++i) {
      if (op.args[i] != kNoOp) state[i] = values_[op.args[i]];
    }
    return state;
  }

  int64_t index_of(const Op& op) const {
    return value_of(op.index[0], [this](const AtomNode& leaf) {
      if (leaf.kind == AtomKind::Symbol) return symbols_[leaf.id];
      return leaf.kind == AtomKind::Axis ? point_[leaf.id] : values_[leaf.id].integer;
    });
  }

  int64_t offset_of(const Op& op) {
    const int64_t offset = index_of(op);
    reach_.at(op.ref) = std::max(reach_.at(op.ref), offset + 1);
    return offset;
  }

  void execute(OpId id) {
    const Op& op = body_[id];
    const bool masked_off = op.mask != kNoOp && values_[op.mask].integer == 0;
    values_[id] = masked_off ? Scalar{} : result_of(id, op);
  }

  Scalar result_of(OpId id, const Op& op) {
    const auto [a, b, c] = operands(op);
    switch (op.kind) {
      case OpKind::Constant: return {op.real, op.integer};
      case OpKind::Index: return {.integer = index_of(op)};
      case OpKind::Inside: return {.integer = index_of(op) >= 0};
      case OpKind::Load: return read_element(op.stored, buffers_[op.ref], offset_of(op));
      case OpKind::Random: return {.real = random_draw(a.integer, op.integer, index_of(op))};
      case OpKind::CheckIndex:
        if (a.integer >= 0 && a.integer < index_of(op)) return a;
        if (report_faults_) throw IndexError(cat("index ", a.integer, " is out of range"));
        return {};
      case OpKind::CheckDivisor:
        if (a.integer == 0 && report_faults_) throw UserError("division by zero");
        return a;
      case OpKind::CheckProbability:
        if (!(a.real >= 0 && a.real <= 1) && report_faults_) throw UserError("no probability");
        return a;
      case OpKind::Scan:
        states_[id] = merged(op.reducer(), op.dtype, states_[id], {a, b, c});
        [[fallthrough]];
      case OpKind::Reduce: return fitted(op.dtype, states_[id][0]);
      case OpKind::Part: return fitted(op.dtype, states_[op.args[0]][op.ref]);
      case OpKind::ColumnSum: return fitted(op.dtype, column_sums_[id][column_][0]);
      case OpKind::Store: stores_.push_back({&op, offset_of(op), a}); return {};
      case OpKind::AtomicAdd:
      case OpKind::AtomicMax: {
        const int64_t offset = offset_of(op);
        const Scalar before = read_element(op.stored, buffers_[op.ref], offset);
        const Reducer reducer = op.kind == OpKind::AtomicAdd ? Reducer::Sum : Reducer::Max;
        const State after = merged(reducer, op.stored, {before}, {a});
        write_element(op.stored, buffers_[op.ref], offset, after[0]);
        return before;
      }
      default: return compute(op, body_[op.args[0]].dtype, a, b, c);
    }
  }

  const LoopNest& nest_;
  const Body& body_;
  std::span<const int64_t> symbols_;
  std::span<void* const> buffers_;
  bool report_faults_;
  std::vector<Placement> placements_;
  std::vector<int64_t> extents_;
  int64_t rows_, columns_, slices_;
  int passes_ = 0;

  std::vector<int64_t> point_;  // with the slice last
  int64_t column_ = 0;
  std::vector<Scalar> values_;
  std::vector<State> states_;
  std::vector<std::vector<State>> column_sums_;
  std::vector<PendingStore> stores_;
  std::vector<int64_t> reach_;
};

int64_t value_of(const AtomNode& atom, const std::function<int64_t(const AtomNode&)>& leaf) {
  if (atom.is_leaf()) return leaf(atom);
  const int64_t a = testing::value_of(atom.a, leaf);
  const int64_t b = testing::value_of(atom.b, leaf);
  switch (atom.kind) {
    case AtomKind::FloorDiv: return floor_quotient(a, b);
    case AtomKind::Mod: return floor_remainder(a, b);
    case AtomKind::Min: return std::min(a, b);
    default: return std::max(a, b);
  }
}

}  // namespace

int64_t value_of(const Expr& expr, const std::function<int64_t(const AtomNode&)>& leaf) {
  int64_t sum = expr.constant();
  for (const Term& term : expr.terms()) {
    int64_t part = term.coefficient;
    for (const Atom& atom : term.factors) part *= value_of(*atom, leaf);
    sum += part;
  }
  return sum;
}

std::vector<int64_t> interpret(const LoopNest& nest, std::span<const int64_t> symbols,
                               std::span<void* const> buffers, bool report_faults) {
  return Interpreter(nest, symbols, buffers, report_faults).run();
}

}  // namespace ferrite::testing
