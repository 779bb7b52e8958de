#include "targets/triton/emit/reductions.h"

#include <limits>

#include "targets/triton/emit/arithmetic.h"

namespace ferrite::triton {
namespace {

using State = std::vector<std::string>;

// Triton reduces narrow types as int32 in some releases and not in others.
DType accumulated(DType type) { return byte_size(type) < 4 ? DType::I32 : type; }

class Reduction {
 public:
  Reduction(KernelText& kernel, const Outline& outline, OpId id)
      : kernel_(kernel),
        outline_(outline),
        mapping_(outline_.mapping),
        id_(id),
        op_(outline_.nest.body[id]),
        reducer_(op_.kind == OpKind::ColumnSum ? Reducer::Sum : op_.reducer()),
        across_(outline_.across(id)) {
    for (int part = 0; part < state_size(reducer_); ++part) {
      state_.push_back(part == 0 ? cat("acc", id) : cat("acc", id, "_", part));
    }
  }

  void start() {
    const uint64_t axes = mapping_.tiled & ~(outline_.accumulates_tiles(id_) ? 0 : across_);
    for (int part = 0; part < state_.size(); ++part) {
      kernel_.line(state_[part], " = tl.full([", join(mapping_.shape(axes)), "], ", identity(part),
                   ", ", type_name(accumulated(type_of(part))), ")");
    }
  }

  void accumulate() {
    State more = elements();
    if (!outline_.accumulates_tiles(id_)) more = reduced(more);
    kernel_.line(join(state_), " = ", merged(state_, more));
  }

  void finish() { name_results(outline_.accumulates_tiles(id_) ? reduced(state_) : state_); }
  void reduce_at_once() { name_results(reduced(elements())); }

  // Only the last axis is tiled, and what lies past its end comes after all that is stored.
  void scan() {
    const int dimension = mapping_.axes.back().dimension;
    const std::string x = element(0);
    std::string prefix =
        reducer_ == Reducer::Sum ? cat("tl.cumsum(", x, ", ", dimension, ")")
        : reducer_ == Reducer::Product
            ? cat("tl.cumprod(", x, ", ", dimension, ")")
            : cat("tl.associative_scan(", x, ", ", dimension, ", ", combiner(), ")");
    if ((mapping_.looped & across_) == 0) return name_results({prefix});
    kernel_.line(kernel_.variable(id_), " = ", merged(state_, {prefix}));
    kernel_.line(state_[0], " = ", merged(state_, reduced(elements())));
    name_results({kernel_.variable(id_)});
  }

 private:
  DType type_of(int part) const { return outline_.nest.body[op_.args[part]].dtype; }
  bool finds_position() const { return reducer_ == Reducer::ArgMax || reducer_ == Reducer::ArgMin; }

  std::string identity(int part) const {
    const DType type = type_of(part);
    const auto limit = [&](bool highest) {
      constexpr double kInfinity = std::numeric_limits<double>::infinity();
      if (is_float(type)) return number(type, highest ? kInfinity : -kInfinity, 0);
      return cat(highest ? highest_integer(type) : lowest_integer(type));
    };
    if (part > 0) return finds_position() ? limit(true) : number(type, 0, 0);
    switch (reducer_) {
      case Reducer::Sum:
      case Reducer::Welford: return number(type, 0, 0);
      case Reducer::Product: return number(type, 1, 1);
      default: return limit(reducer_ == Reducer::Min || reducer_ == Reducer::ArgMin);
    }
  }

  std::string element(int part) const {
    const OpId arg = op_.args[part];
    const std::string value =
        converted(kernel_.variable(arg), type_of(part), accumulated(type_of(part)));
    return kernel_.broadcast(value, outline_.varying[arg], mapping_.tiled);
  }

  // With the identity in the places that lie past an end.
  State elements() const {
    const std::string mask = kernel_.selector(across_);
    State state;
    for (int part = 0; part < state_.size(); ++part) {
      const std::string x = element(part);
      state.push_back(mask.empty() ? x
                                   : cat("tl.where(", mask, ", ", x, ", ", identity(part), ")"));
    }
    return state;
  }

  std::string helper(const char* verb) const {
    switch (reducer_) {
      case Reducer::ArgMax: return cat(verb, "_argmax");
      case Reducer::ArgMin: return cat(verb, "_argmin");
      case Reducer::Welford: return cat(verb, "_welford");
      default: return cat(verb, "_softmax");
    }
  }

  std::string combiner() const {
    if (reducer_ == Reducer::Product) return "product_of";
    if (reducer_ == Reducer::LogAddExp) return "log_add_exp";
    return reducer_ == Reducer::Max ? "greatest_of" : "least_of";
  }

  std::string merged(const State& a, const State& b) const {
    if (reducer_ == Reducer::Sum) return cat(a[0], " + ", b[0]);
    return cat(a.size() == 1 ? combiner() : helper("merge"), "(", join(a), ", ", join(b), ")");
  }

  // Reduces one dimension after another. With none left over the result is a scalar.
  State reduced(State state) {
    const bool keeps = (mapping_.tiled & ~across_) != 0;
    for (const int axis : mapping_.dimensions) {
      if (((across_ >> axis) & 1) == 0) continue;
      const int dimension = keeps ? mapping_.axes[axis].dimension : 0;
      const char* keyword = keeps ? ", keep_dims=True" : "";
      if (reducer_ == Reducer::Sum) {
        state = {cat("tl.sum(", state[0], ", ", dimension, keyword, ")")};
      } else if (state.size() == 1) {
        state = {cat("tl.reduce(", state[0], ", ", dimension, ", ", combiner(), keyword, ")")};
      } else {
        State parts;
        for (size_t part = 0; part < state.size(); ++part) {
          parts.push_back(cat("r", id_, "_", axis, "_", part));
        }
        kernel_.line(join(parts), " = ", helper("reduce"), "(", join(state), ", ", dimension, ", ",
                     keeps ? "True" : "False", ")");
        state = std::move(parts);
      }
    }
    return state;
  }

  void name_results(const State& state) {
    for (int part = 0; part < state.size(); ++part) {
      const std::string name = component(id_, part);
      const std::string value = converted(state[part], accumulated(type_of(part)), type_of(part));
      if (value != name) kernel_.line(name, " = ", value);
    }
  }

  KernelText& kernel_;
  const Outline& outline_;
  const Mapping& mapping_;
  OpId id_;
  const Op& op_;
  Reducer reducer_;
  uint64_t across_;
  State state_;
};

}  // namespace

void write_reduction(KernelText& kernel, const Outline& outline, const Statement& statement) {
  Reduction reduction(kernel, outline, statement.id);
  switch (statement.kind) {
    case Statement::Kind::Start: return reduction.start();
    case Statement::Kind::Accumulate: return reduction.accumulate();
    case Statement::Kind::Finish: return reduction.finish();
    default:
      const bool scans = outline.nest.body[statement.id].kind == OpKind::Scan;
      return scans ? reduction.scan() : reduction.reduce_at_once();
  }
}

std::string component(OpId reduction, int number) {
  return number == 0 ? cat("v", reduction) : cat("v", reduction, "_", number);
}

}  // namespace ferrite::triton
