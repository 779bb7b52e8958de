#include "plan/passed_numbers.h"

#include <algorithm>

#include "sym/substitute.h"

namespace ferrite {
namespace {

constexpr size_t kMostNumbers = 64;

bool is_lone_nest(const Step& step) {
  return step.is_nest() && step.nests().size() == 1 && step.unfused.empty();
}

// The nest with what `replace` gives in place of each Index.
LoopNest with_indices(const LoopNest& nest, const std::function<OpId(Op, Body&)>& replace) {
  return rewritten(nest, [&](Op op, Body& body) {
    return op.kind == OpKind::Index ? replace(std::move(op), body) : body.add(std::move(op));
  });
}

class NumberPasser {
 public:
  NumberPasser(const Program& program, const Device& device)
      : buffer_(static_cast<BufferId>(program.buffers.size())),
        is_number_(program.symbol_count, true) {
    for (const auto& [symbol, value] : program.fixed_symbols) is_number_[symbol] = false;
    for (const Step& step : program.steps) {
      for (const BufferId id : footprint_of(program, step).writes) {
        for (const Binding& binding : program.buffers[id].bindings)
          is_number_[binding.symbol] = false;
      }
      if (symbols_of(program, step).empty()) continue;
      Step rest = step;
      if (is_lone_nest(step) && step.device == device) {
        rest.nest() = with_indices(
            step.nest(), [](const Op&, Body& body) { return body.integer(DType::I64, 0); });
      }
      for (const int symbol : symbols_of(program, rest)) is_number_[symbol] = false;
    }
  }

  bool is_for(const Step& step) const {
    return is_lone_nest(step) && std::ranges::any_of(symbols_of(step.nest()), [&](int symbol) {
             return is_number_[symbol];
           });
  }

  // An Index becomes its part without the numbers, plus the rest if that is the same at all points.
  LoopNest loading(const LoopNest& nest) {
    Substitution without_numbers([&](const AtomNode& leaf) {
      const bool is_number = leaf.kind == AtomKind::Symbol && is_number_[leaf.id];
      return is_number ? std::optional(Expr(0)) : std::nullopt;
    });
    return with_indices(nest, [&](Op op, Body& body) {
      const Expr whole = op.index[0];
      const Expr own = whole.is_size() ? Expr(0) : without_numbers(whole), number = whole - own;
      if (!number.mentions().symbols || !number.is_size() || numbers_.size() == kMostNumbers)
        return body.add(std::move(op));
      const auto slot = std::ranges::find(numbers_, number) - numbers_.begin();
      if (slot == numbers_.size()) numbers_.push_back(number);
      op.index[0] = own;
      return body.apply(OpKind::Add, body.add(std::move(op)), load(slot, body));
    });
  }

  const std::vector<Expr>& numbers() const { return numbers_; }

  LoopNest storing() const {
    LoopNest nest{{1}, 1, {}};
    for (int64_t slot = 0; slot < numbers_.size(); ++slot) {
      const OpId number =
          nest.body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {numbers_[slot]}});
      nest.body.add({.kind = OpKind::Store,
                     .dtype = DType::I64,
                     .args = {number, kNoOp, kNoOp},
                     .index = {slot},
                     .ref = buffer_,
                     .stored = DType::I64});
    }
    return nest;
  }

 private:
  OpId load(int64_t slot, Body& body) const {
    return body.add({.kind = OpKind::Load,
                     .dtype = DType::I64,
                     .index = {slot},
                     .ref = buffer_,
                     .stored = DType::I64});
  }

  BufferId buffer_;
  std::vector<bool> is_number_;  // by symbol
  std::vector<Expr> numbers_;
};

}  // namespace

bool pass_numbers_in_memory(Program& program, const Device& device, const TargetInfo& target_info) {
  NumberPasser passer(program, device);
  std::vector<int> origins;
  for (Step& step : program.steps) {
    if (!passer.is_for(step)) continue;
    LoopNest nest = passer.loading(step.nest());
    if (!target_info.takes(device, nest)) continue;
    step.nest() = std::move(nest);
    if (origins.empty()) origins = {step.origins.front()};
  }
  if (origins.empty() || passer.numbers().empty()) return false;
  const auto buffer = static_cast<BufferId>(program.buffers.size());
  const TensorType type{DType::I64, device, {std::ssize(passer.numbers())}, {1}};
  program.buffers.push_back({.type = type, .storage = buffer, .computed = true});
  program.steps.insert(program.steps.begin(), {passer.storing(), device, origins});
  return true;
}

}  // namespace ferrite
