#include "targets/cuda/emit/pack_loop.h"

#include <algorithm>
#include <bit>

#include "ir/integer_bounds.h"
#include "support/error.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"
#include "sym/substitute.h"

namespace ferrite::cuda {
namespace {

constexpr int kDrawsAtOnce = 4;
constexpr int kChainsAtOnce = 4;
constexpr int kFactorsSearched = 6;  // deep

// Whether the Reduce's elements are bare values, for which its reducer has a cheaper rule.
bool reduces_values(const Body& body, const Op& op) {
  const auto is = [&](OpId id, double value) {
    return body[id].kind == OpKind::Constant && body[id].real == value;
  };
  if (op.reducer() == Reducer::Welford) return is(op.args[1], 0) && is(op.args[2], 1);
  return op.reducer() == Reducer::Softmax && is(op.args[1], 1);
}

// Whether an ArgMax's or ArgMin's positions rise along the axis.
bool has_rising_positions(const Body& body, const Op& op, int axis) {
  if (op.reducer() != Reducer::ArgMax && op.reducer() != Reducer::ArgMin) return false;
  const Op& position = body[op.args[1]];
  if (position.kind != OpKind::Index || position.index[0].mentions().loaded) return false;
  const std::optional<Expr> step = stride_of(position.index[0], axis);
  return step && is_nonnegative(*step);
}

// Whether the operation is a relaxed a / (1 + exp(b)).
bool divides_by_large(const Body& body, const Op& op) {
  if (!op.relaxed || op.dtype != DType::F32 || body[op.args[1]].kind != OpKind::Add) return false;
  const auto is_one_and_exp = [&](OpId a, OpId b) {
    return body[a].kind == OpKind::Constant && body[a].real == 1 && body[b].kind == OpKind::Exp;
  };
  const auto& terms = body[op.args[1]].args;
  return is_one_and_exp(terms[0], terms[1]) || is_one_and_exp(terms[1], terms[0]);
}

// Whether a float is a product with a flag or a choice of zero, as a masked gradient is.
bool is_often_zero(const Body& body, OpId id, int depth) {
  const Op& op = body[id];
  const auto operand_is = [&](int i) {
    return depth > 0 && is_often_zero(body, op.args[i], depth - 1);
  };
  switch (op.kind) {
    case OpKind::Constant: return op.real == 0;
    case OpKind::Cast: return body[op.args[0]].dtype == DType::Bool;
    case OpKind::Select: return operand_is(1) || operand_is(2);
    case OpKind::Mul: return operand_is(0) || operand_is(1);
    case OpKind::Neg:
    case OpKind::Div: return operand_is(0);
    default: return false;
  }
}

// Whether a Select gives 0 where a load is masked off, which here the load itself does.
bool zeroes_masked_load(const Body& body, const Op& select) {
  const Op &load = body[select.args[1]], &zero = body[select.args[2]];
  return load.kind == OpKind::Load && load.mask == select.args[0] &&
         zero.kind == OpKind::Constant && std::bit_cast<int64_t>(zero.real) == 0 &&
         zero.integer == 0;
}

// Whether the f32 has no more digits than a half type.
bool is_short(const Body& body, const Op& op) {
  if (op.kind == OpKind::Select && zeroes_masked_load(body, op))
    return is_short(body, body[op.args[1]]);
  return (op.kind == OpKind::Load || op.kind == OpKind::Round) && is_half(op.stored);
}

// An i32 of few bits, plus a constant.
struct SmallInteger {
  OpId bits = kNoOp;
  uint64_t mask = 0, sign = 0;  // its bits, and the one of them that is negative, if any
  int64_t offset = 0;
};

// What the operation converts to f32, if it is such a number.
std::optional<SmallInteger> small_integer_in(const Body& body, const Op& cast) {
  constexpr int64_t kMost = 1 << 20;
  SmallInteger small{cast.args[0]};
  if (cast.dtype != DType::F32 || body[small.bits].dtype != DType::I32) return std::nullopt;
  for (const Op* sum = &body[small.bits]; sum->kind == OpKind::Add || sum->kind == OpKind::Sub;
       sum = &body[small.bits]) {
    const Op& term = body[sum->args[1]];
    if (term.kind != OpKind::Constant) break;
    small.offset += sum->kind == OpKind::Add ? term.integer : -term.integer;
    small.bits = sum->args[0];
  }
  const Interval bounds = bounds_of(body, small.bits);
  if (!encloses({-kMost, kMost}, bounds) || std::abs(small.offset) > kMost) return std::nullopt;
  const uint64_t size = std::bit_ceil<uint64_t>(std::max(bounds.high + 1, -bounds.low));
  small.sign = bounds.low < 0 ? size : 0;
  small.mask = small.sign + size - 1;
  return small;
}

}  // namespace

std::string packed(DType stored, const std::string& values) {
  return is_narrow_float(stored) ? narrowed(stored, values) : cat("pack_of(", values, ")");
}

PackLoop::PackLoop(Strip& strip)
    : strip_(strip),
      kernel_(strip.kernel_),
      body_(kernel_.body),
      points_(strip.points_),
      packing_(points_.packing) {}

void PackLoop::write(const std::vector<OpId>& roots, const std::string& writer) {
  if (roots.empty()) return;
  writer_ = writer;
  const std::vector<bool> work = strip_.work_for(roots);
  for (OpId id = 0; id < body_.size(); ++id) {
    const bool is_root = std::find(roots.begin(), roots.end(), id) != roots.end();
    if (is_root && accumulates(body_[id])) {
      accumulate(id);
    } else if (work[id] && strip_.owns(id)) {
      evaluate(id, is_root);
    }
  }
  flush();
}

void PackLoop::evaluate(OpId id, bool keeps) {
  const Op& op = body_[id];
  if (const auto cut = points_.is_streamed ? std::nullopt : packing_.straddling(id))
    return load_straddling(id, *cut, keeps);
  if (op.kind == OpKind::Load) return load(id, keeps);
  if (op.kind == OpKind::Store || packing_.is_wide(id)) return store(id);
  if (op.kind == OpKind::Scan) return scan(id);
  if (op.kind == OpKind::Random && !packing_.varies(op.args[0]) &&
      packing_.lanes() % kDrawsAtOnce == 0 && packing_.is_aligned(id, kDrawsAtOnce)) {
    before_lanes_.push_back(cat("const auto d", id, " = draw_pack<", packing_.lanes(), ">(",
                                value(op.args[0]), ", ", index(op.index[0], false), ", ",
                                op.integer, "u);"));
    bind(id, cat("d", id, "[l]"));
  } else {
    bind(id, computation(id));
  }
  if (keeps) keep(id, name_of(op.dtype), value(id));
}

void PackLoop::bind(OpId id, const std::string& value) {
  lines_for(id).push_back(cat("const ", name_of(body_[id].dtype), " v", id, " = ", value, ";"));
  values_[id] = cat("v", id);
}

void PackLoop::keep(OpId id, std::string_view type, const std::string& value) {
  const bool by_lane = packing_.varies(id);
  const std::string element = name('k', id) + strip_.subscripts(by_lane);
  before_loop_.push_back(cat(type, " ", name('k', id), strip_.bounds(by_lane), " = {};"));
  lines_for(id).push_back(cat(element, " = ", value, ";"));
  strip_.define(id, element);
}

std::string PackLoop::computation(OpId id) {
  const Op& op = body_[id];
  const bool by_lane = packing_.varies(id);
  const auto wide_index = [&] {
    return op.index[0].is_size() ? kernel_.indices.wide_size(op.index[0])
                                 : index(op.index[0], by_lane);
  };
  const auto or_zero = [&](const std::string& condition, const std::string& text) {
    const std::string all = all_of({condition, op.mask == kNoOp ? "" : value(op.mask)});
    return all.empty() ? text : cat(all, " ? ", text, " : 0");
  };
  switch (op.kind) {
    case OpKind::Index: return wide_index();
    case OpKind::Inside: return cat(wide_index(), " >= 0");
    case OpKind::Random:
      return cat("draw_one(", value(op.args[0]), ", ", wide_index(), ", ", op.integer, "u)");
    case OpKind::CheckIndex:
      return or_zero("", cat("check_index(", value(op.args[0]), ", ", wide_index(), ", fault)"));
    case OpKind::CheckDivisor: return value(op.args[0]);
    case OpKind::CheckProbability:
      return or_zero("", cat("check_probability(", value(op.args[0]), ", fault)"));
    case OpKind::AtomicAdd:
    case OpKind::AtomicMax:
      return or_zero(
          all_of({writer_, op.relaxed ? cat(value(op.args[0]), " != 0") : ""}),
          cat(name_of(op.kind), "(&", address(id, by_lane), ", ", value(op.args[0]), ")"));
    case OpKind::Cast:
      if (const auto small = small_integer_in(body_, op); small && points_.is_streamed) {
        return cat("small_to_float(", value(small->bits), ", ", small->mask, ", ", small->sign,
                   ", ", small->offset, ")");
      }
      return expression(op, [&](OpId arg) { return value(arg); });
    case OpKind::Select:
      // A skeleton may have fetched the load in a way of its own.
      if (zeroes_masked_load(body_, op) && strip_.raw_.contains(op.args[1]))
        return value(op.args[1]);
      return expression(op, [&](OpId arg) { return value(arg); });
    case OpKind::Add:
      for (const int side : {0, 1}) {
        if (const auto factors = exact_factors(op.args[side]))
          return cat("fused_multiply_add(", *factors, ", ", value(op.args[1 - side]), ")");
      }
      return expression(op, [&](OpId arg) { return value(arg); });
    case OpKind::Div:
      if (divides_by_large(body_, op)) {
        return cat("divide_by_large(", value(op.args[0]), ", ", value(op.args[1]), ")");
      }
      if (!op.relaxed && is_often_zero(body_, op.args[0], kFactorsSearched))
        return cat("divide_sparse(", value(op.args[0]), ", ", value(op.args[1]), ")");
      [[fallthrough]];
    default: return expression(op, [&](OpId arg) { return value(arg); });
  }
}

std::optional<std::string> PackLoop::exact_factors(OpId id) const {
  const Op& op = body_[id];
  if (op.kind != OpKind::Mul || !values_.contains(id) || !is_short(body_, body_[op.args[0]]) ||
      !is_short(body_, body_[op.args[1]])) {
    return std::nullopt;
  }
  return cat(value(op.args[0]), ", ", value(op.args[1]));
}

void PackLoop::load(OpId id, bool keeps) {
  const Op& op = body_[id];
  const bool shifted = points_.has_margin && packing_.is_shifted(id);
  const auto interleaving = points_.interleaves ? packing_.interleaving(id) : std::nullopt;
  const auto [period, phase, at_once] = interleaving.value_or(Packing::Interleaving{});
  const bool wide = shifted || interleaving || packing_.is_wide(id);
  const bool by_lane = packing_.varies(id) && !wide;
  const int elements = packing_.lanes() * period;
  const std::string raw = name('r', id);
  const std::string type =
      wide ? cat("Pack<", name_of(op.stored), ", ", elements, ">") : cat(name_of(op.stored));
  std::string element = raw + (keeps ? strip_.subscripts(by_lane) : "");
  std::string source = address(id, by_lane);
  if (shifted) {
    source = cat("load_shifted<", elements, ">(b", op.ref, ", ", index(op.index[0], false), ")");
  } else if (wide) {
    source = cat(points_.is_streamed ? "load_pack_once<" : "load_pack<", elements, ">(&b", op.ref,
                 "[", index(op.index[0] - phase, false), "])");
  }
  // The phases of a period share their pack.
  const bool is_first = !interleaving || !interleaved_.contains(source);
  if (interleaving) element = interleaved_.emplace(source, element).first->second;
  if (is_first) {
    Lines& lines = by_lane ? each_lane_ : before_lanes_;
    (keeps ? before_loop_ : lines)
        .push_back(cat(type, " ", raw, keeps ? strip_.bounds(by_lane) : "", " = {};"));
    lines.push_back(cat(guard(id), element, " = ", source, ";"));
  }
  if (wide) {
    const std::string lane = packing_.varies(id) ? times("l", period) : "";
    element += cat("[", sum_of({lane, phase > 0 ? cat(phase) : ""}), "]");
  }
  values_[id] = widened(op.stored, element);
  if (!keeps) return;
  strip_.define(id, values_[id]);
  strip_.raw_[id] = element;
  if (!is_first) return;
  strip_.staged_loads_.push_back(raw);
  if (wide) strip_.packs_loaded_.push_back(raw);
}

// Loads it unless another tap has.
std::string PackLoop::aligned_pack(OpId id, const Packing::AlignedPack& pack, bool keeps) {
  const Op& op = body_[id];
  for (const SharedPack& known : shared_packs_) {
    if (known.buffer == op.ref && known.is_kept == keeps && known.pack == pack) return known.text;
  }
  const std::string raw = cat(name('r', id), "_", shared_packs_.size());
  std::string text = raw + (keeps ? strip_.subscripts(false) : "");
  (keeps ? before_loop_ : before_lanes_)
      .push_back(cat("Pack<", name_of(op.stored), ", ", packing_.lanes(), "> ", raw,
                     keeps ? strip_.bounds(false) : "", " = {};"));
  Lines tests;
  for (const Expr& test : pack.tests) tests.push_back(cat(index(test, false), " >= 0"));
  before_lanes_.push_back(cat(tests.empty() ? "" : cat("if (", all_of(tests), ") "), text,
                              " = load_pack<", packing_.lanes(), ">(&b", op.ref, "[",
                              index(pack.offset, false), "]);"));
  if (keeps) strip_.packs_loaded_.push_back(raw);
  shared_packs_.push_back({op.ref, keeps, pack, text});
  return text;
}

void PackLoop::load_straddling(OpId id, const Packing::Straddling& cut, bool keeps) {
  Lines packs;
  for (const Packing::AlignedPack& pack : cut.packs) packs.push_back(aligned_pack(id, pack, keeps));
  const std::string element = cut.shift == 0
                                  ? packs[0] + "[l]"
                                  : cat("lane_of_two(", join(packs), ", l + ", cut.shift, ")");
  values_[id] = widened(body_[id].stored, element);
  if (!keeps) return;
  strip_.define(id, values_[id]);
  strip_.raw_[id] = element;
}

void PackLoop::load_across(OpId id) {
  const DType type = body_[id].stored;
  const std::string raw = name('r', id);
  kernel_.out.line("Pack<", name_of(type), ", ", points_.packs, "> ", raw, "[", packing_.lanes(),
                   "] = {};");
  kernel_.out.open(points_.present.empty() ? "" : cat("if (", points_.present, ")"));
  kernel_.out.line("const int u = 0;");
  kernel_.write(points_.coordinates);
  const std::vector<Expr> indices = *index_tests_of(body_, body_[id]);
  Lines tests;
  for (const Expr& test : indices) tests.push_back(cat(index(test, true), " >= 0"));
  kernel_.out.line("UNROLL for (int l = 0; l < ", packing_.lanes(), "; ++l) ",
                   tests.empty() ? "" : cat("if (", all_of(tests), ") "), raw, "[l] = load_pack<",
                   points_.packs, ">(&", address(id, true), ");");
  kernel_.out.close();
  strip_.define(id, widened(type, raw + (packing_.varies(id) ? "[l][u]" : "[0][u]")));
}

void PackLoop::prefetch(const std::vector<OpId>& loads) {
  if (loads.empty()) return;
  for (const OpId id : loads)
    before_lanes_.push_back(cat("ptx_prefetch(&", address(id, false), ");"));
  flush();
}

void PackLoop::store(OpId id) {
  const Op& op = body_[id];
  if (!packing_.is_wide(id)) {
    if (const auto interleaving = points_.interleaves ? packing_.interleaving(id) : std::nullopt)
      return store_interleaved(id, *interleaving);
    if (points_.across && points_.across->is_wide(id) && packing_.takes_each_lane(id) &&
        op.mask == kNoOp && !op.index[0].mentions().loaded) {
      return store_across(id);
    }
    lines_for(id).push_back(cat(guard(id, writer_), address(id, packing_.varies(id)), " = ",
                                narrowed(op.stored, value(op.args[0])), ";"));
    return;
  }
  const std::string lanes = cat("s", id);
  before_lanes_.push_back(
      cat(name_of(computed(op.stored)), " ", lanes, "[", packing_.lanes(), "];"));
  each_lane_.push_back(cat(lanes, "[l] = ", value(op.args[0]), ";"));
  const bool skips_zeros = op.kind == OpKind::AtomicAdd && op.relaxed;
  after_lanes_.push_back(
      cat(guard(id, all_of({writer_, skips_zeros ? cat("any_nonzero(", lanes, ")") : ""})),
          op.kind == OpKind::Store ? "store_pack(&" : "atomic_add_pack(&", address(id, false), ", ",
          packed(op.stored, lanes), ");"));
}

bool PackLoop::reserve_staging(const Expr& start, int period, int packs) {
  constexpr int kFewestStagedPacks = 3, kPackBytes = 16, kMostStagedBytes = 32 << 10;
  const std::vector<Expr>& extents = kernel_.nest.extents;
  const int bytes = kernel_.block_threads() * (packs | 1) * kPackBytes;
  if (points_.is_whole_warp.empty() || packs < kFewestStagedPacks ||
      staged_bytes_ + bytes > kMostStagedBytes ||
      !(start - linearize(make_axes(extents), extents) * period).is_size()) {
    return false;
  }
  staged_bytes_ += bytes;
  return true;
}

// The first store of a period writes the whole pack, once the lanes have filled it.
void PackLoop::store_interleaved(OpId id, const Packing::Interleaving& interleaving) {
  const Op& op = body_[id];
  const auto [period, phase, at_once] = interleaving;
  const std::string start = cat("&b", op.ref, "[", index(op.index[0] - phase, false), "]");
  const auto [known, is_first] = interleaved_.emplace(start, cat("s", id));
  const std::string& values = known->second;
  if (is_first) {
    const int count = packing_.lanes() * period / at_once;
    before_lanes_.push_back(
        cat(name_of(computed(op.stored)), " ", values, "[", count, "][", at_once, "];"));
    const std::string each = cat("UNROLL for (int w = 0; w < ", count, "; ++w) ");
    const std::string pack = packed(op.stored, values + "[w]");
    if (reserve_staging(op.index[0] - phase, period, count)) {
      after_lanes_.push_back(
          cat("Pack<", name_of(op.stored), ", ", at_once, "> p", id, "[", count, "];"));
      after_lanes_.push_back(cat(each, "p", id, "[w] = ", pack, ";"));
      after_lanes_.push_back(cat("store_run<", kernel_.block_threads(), ">(", start, ", p", id,
                                 ", ", points_.is_whole_warp, ");"));
    } else {
      after_lanes_.push_back(cat(guard(id, writer_), each, "store_pack(", start, " + w * ", at_once,
                                 ", ", pack, ");"));
    }
  }
  const std::string place =
      cat("(", packing_.varies(id) ? times("l", period) : "0", " + ", phase, ")");
  lines_for(id).push_back(cat(values, "[", place, " / ", at_once, "][", place, " % ", at_once,
                              "] = ", value(op.args[0]), ";"));
}

// The values wait until the loop is over, for one wide access for each lane.
void PackLoop::store_across(OpId id) {
  const Op& op = body_[id];
  const std::string values = name('s', id);
  before_loop_.push_back(cat(name_of(computed(op.stored)), " ", values, "[", packing_.lanes(), "][",
                             points_.packs, "];"));
  each_lane_.push_back(cat(values, "[l][u] = ", value(op.args[0]), ";"));
  const std::string condition = all_of({points_.present, writer_});
  after_loop_.push_back(condition.empty() ? "{" : cat("if (", condition, ") {"));
  after_loop_.emplace_back("  const int u = 0;");
  for (const std::string& line : points_.coordinates) after_loop_.push_back("  " + line);
  after_loop_.push_back(cat("  UNROLL for (int l = 0; l < ", packing_.lanes(),
                            "; ++l) store_pack(&", address(id, true), ", ",
                            packed(op.stored, values + "[l]"), ");"));
  after_loop_.emplace_back("}");
}

Lines PackLoop::components(const Op& op) const {
  Lines parts;
  for (const OpId arg : op.args) {
    if (arg != kNoOp) parts.push_back(value(arg));
  }
  return parts;
}

void PackLoop::accumulate(OpId id) {
  const Op& op = body_[id];
  const bool bare = op.kind == OpKind::Reduce && reduces_values(body_, op);
  const Lines parts = components(op);
  const std::string element = bare ? parts[0] : cat("{", join(parts), "}");

  // A chain of these is slower than a tree of additions, unless several run side by side.
  const auto factors = exact_factors(op.args[0]);
  if (factors && op.kind == OpKind::Reduce && op.reducer() == Reducer::Sum &&
      std::ranges::count(body_, OpKind::Reduce, &Op::kind) >= kChainsAtOnce) {
    const std::string total = cat("a", id, packing_.varies(id) ? "[l]" : "", ".first");
    Lines& lines = packing_.lanes() > 1 ? each_lane_ : lines_for(id);
    lines.push_back(cat(total, " = fused_multiply_add(", *factors, ", ", total, ");"));
    return;
  }
  if (packing_.lanes() > 1 && !packing_.varies(id)) {  // the lanes share one accumulator
    const std::string type = bare ? cat(name_of(op.dtype)) : kernel_.state_type(id);
    before_lanes_.push_back(cat(type, " e", id, "[", packing_.lanes(), "];"));
    each_lane_.push_back(cat("e", id, "[l] = ", element, ";"));
    const bool rises = has_rising_positions(body_, op, packing_.axis());
    const char* method = bare ? "absorb_values" : "absorb_rising";
    after_lanes_.push_back(bare || rises ? cat("a", id, ".", method, "(e", id, ");")
                                         : cat("absorb(a", id, ", e", id, ");"));
    return;
  }
  const bool by_pack = op.kind == OpKind::ColumnSum && points_.packs > 1;
  const std::string total = cat("a", id, by_pack ? "[u]" : "", packing_.varies(id) ? "[l]" : "");
  lines_for(id).push_back(bare ? cat(total, ".absorb_values({", element, "});")
                               : cat(total, " = ", total, ".merged(", element, ");"));
}

// The sweep has declared the carry a<id> and the slots.
void PackLoop::scan(OpId id) {
  const std::string states = name('k', id);
  const std::string element =
      cat(states, points_.packs > 1 ? "[u]" : "[0]", packing_.varies(id) ? "[l]" : "[0]");
  before_loop_.push_back(
      cat(kernel_.state_type(id), " ", states, "[", points_.packs, "][", packing_.lanes(), "];"));
  before_loop_.push_back(cat("reset(", states, ");"));
  lines_for(id).push_back(cat(element, " = {", join(components(body_[id])), "};"));
  const int threads = kernel_.tiling.inner_threads;
  after_loop_.push_back(
      body_[id].sorts()
          ? cat("sort_packs<", threads, ", ", kernel_.block_threads(), ">(", states,
                ", sort_slots);")
          : cat("scan_packs<", threads, ">(", states, ", a", id, ", slots", id, ");"));
  strip_.define(id, element + ".first");
}

std::string PackLoop::value(OpId id) const {
  if (body_[id].kind == OpKind::Constant) return literal(body_[id]);
  if (const auto local = values_.find(id); local != values_.end()) return local->second;
  for (const Strip* strip = &strip_; strip != nullptr; strip = strip->outer_) {
    if (const auto kept = strip->kept_.find(id); kept != strip->kept_.end()) return kept->second;
  }
  throw InternalError(cat("operation ", id, " is used before it is computed in\n", kernel_.nest));
}

std::string PackLoop::index(const Expr& expr, bool by_lane) {
  return kernel_.indices.print(expr, [&](const AtomNode& leaf) {
    if (leaf.kind == AtomKind::Loaded) return cat("idx(", value(leaf.id), ")");
    return by_lane && leaf.id == packing_.axis() ? cat("(i", leaf.id, " + l)") : cat("i", leaf.id);
  });
}

std::string PackLoop::address(OpId id, bool by_lane) {
  const Op& op = body_[id];
  // From the pack's address, so that the lanes differ by an immediate offset.
  if (by_lane && packing_.is_contiguous(id)) return cat("(&", address(id, false), ")[l]");
  return cat("b", op.ref, "[", index(op.index[0], by_lane), "]");
}

std::string PackLoop::guard(OpId id, const std::string& condition) const {
  const OpId mask = body_[id].mask;
  const std::string all = all_of({condition, mask == kNoOp ? "" : value(mask)});
  return all.empty() ? "" : cat("if (", all, ") ");
}

std::string PackLoop::name(char prefix, OpId id) const {
  return cat(std::string_view(&prefix, 1), id, points_.suffix);
}

void PackLoop::flush() {
  SourceWriter& out = kernel_.out;
  kernel_.write(before_loop_);
  Lines headers;
  if (!points_.present.empty()) headers.push_back(cat("if (", points_.present, ")"));
  if (points_.packs > 1)
    headers.push_back(cat("UNROLL for (int u = 0; u < ", points_.packs, "; ++u)"));
  if (!points_.live.empty()) headers.push_back(cat("if (", points_.live, ")"));
  for (const std::string& header : headers) out.open(header);
  if (headers.empty()) out.open();
  kernel_.write(points_.coordinates);
  kernel_.write(before_lanes_);
  if (!each_lane_.empty()) {
    out.open("UNROLL for (int l = 0; l < ", packing_.lanes(), "; ++l)");
    kernel_.write(each_lane_);
    out.close();
  }
  kernel_.write(after_lanes_);
  for (size_t i = 0; i < std::max<size_t>(headers.size(), 1); ++i) out.close();
  kernel_.write(after_loop_);
}

}  // namespace ferrite::cuda
