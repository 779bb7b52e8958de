#include "targets/cpu/attention.h"

#include <algorithm>
#include <map>
#include <utility>

#include "codegen/access.h"
#include "codegen/nest_part.h"
#include "codegen/score_masks.h"
#include "codegen/word_arithmetic.h"
#include "ir/attention_nest.h"
#include "ir/axes.h"
#include "ir/footprint.h"
#include "support/integer.h"
#include "sym/bounds.h"
#include "targets/cpu/body_writer.h"
#include "targets/cpu/cost.h"
#include "targets/cpu/emit.h"

namespace ferrite::cpu {
namespace {

constexpr int64_t kTileKeys = 64;  // as in the prelude
constexpr int64_t kKeysAhead = 32;
constexpr int64_t kStripRows = 6;
constexpr int64_t kMostBlockRows = 192;
constexpr int64_t kBlockBytes = 192 << 10;  // of queries and results, which stay in the cache
constexpr int64_t kLeastThreadProducts = 1 << 18;

// The axes of a row function. The last is a key's place in its tile, or runs over a vector's
// elements.
enum RowAxis : uint8_t { kBatch, kRow, kTile, kKey, kElement, kRowAxes };

class AttentionWriter {
 public:
  AttentionWriter(const Phase& phase, const Assumptions& assumptions, const Chip& chip)
      : nest_(phase.nest),
        form_(nest_),
        tiling_(phase.tiling),
        assumptions_{.narrow_indices = assumptions.narrow_indices},
        chip_(chip),
        type_(nest_.body[form_.attend].dtype),
        tile_(buffer_count(nest_)),
        batches_(points_of(nest_, form_.batch_axes)),
        rows_(points_of(nest_, form_.row_axes)),
        buffers_(buffer_declarations(nest_.body, source_.buffers)) {}

  KernelSource write(const std::string& name) {
    const Expr &depth = nest_.extents[form_.depth_axis], &width = nest_.extents[form_.width_axis];
    const Expr& keys = nest_.extents[form_.key_axis];
    write_loader("query", form_.query, depth);
    const bool are_keys_transposed = write_tile_loader("key", form_.key, form_.depth_axis);
    const bool are_values_transposed = write_tile_loader("value", form_.value, form_.width_axis);
    const bool has_softmax = nest_.body[form_.attend].kind == OpKind::Attend;
    const bool is_exact = write_scores(has_softmax);
    write_results(width);
    bool are_second_keys_transposed = false;
    if (form_.second_product != kNoOp) {
      const auto [query, key, none] = nest_.body[form_.second_product].args;
      write_loader("second_query", query, depth);
      are_second_keys_transposed = write_tile_loader("second_key", key, form_.depth_axis);
    }

    const int lanes = chip_.vector_bytes / byte_size(type_);
    const size_t sizes = source_.buffers.size() + source_.parameters.size();
    for (const Expr& size : {batches_, rows_, keys}) source_.parameters.push_back({size});
    SourceWriter main;
    main.open("extern \"C\" void ", name,
              "(const i64* arguments, idx share, idx shares, Fault& fault)");
    main.line("const i64* const sizes = arguments + ", sizes, ";");
    main.line("constexpr AttentionForm kForm{.depth = ", depth, ", .width = ", width,
              ", .products = ", form_.second_product == kNoOp ? 1 : 2,
              ", .block = ", tiling_.rows_each, ", .strip = ", tiling_.unroll,
              ", .registers = ", chip_.vector_registers, ",");
    main.line("    .has_softmax = ", int{has_softmax}, ", .is_mask_exact = ", int{is_exact}, ",");
    main.line("    .are_keys_transposed = {", int{are_keys_transposed}, ", ",
              int{are_second_keys_transposed},
              "}, .are_values_transposed = ", int{are_values_transposed}, "};");
    main.line("Attention<", name_of(type_), ", kForm, ", join(functions_), ">::run(");
    main.line("    arguments, fault, sizes[0], sizes[1], sizes[2], share, shares);");
    main.close();
    // A function with wider types has fewer lanes, and so a prelude of its own.
    const std::string own = std::exchange(texts_[lanes], "");
    for (const auto& [other, text] : texts_) {
      if (!text.empty())
        source_.text += cat("namespace lanes", other, " {\n", with_prelude(text, other), "}\n");
    }
    source_.text += with_prelude(own + main.text(), lanes);
    source_.name = name;
    const Expr blocks = batches_ * ceil_div(rows_, tiling_.rows_each);
    const Expr products = batches_ * max(rows_, kStripRows) * keys * (depth + width);
    source_.tasks = min(blocks, max(floor_div(products, kLeastThreadProducts), 1));
    return std::move(source_);
  }

 private:
  // A map along the elements, or along the keys. The latter has its element in the row's place.
  NestPart start(const LoopNest& from, const Expr& elements, bool is_along_keys = false) const {
    const Expr tiles = ceil_div(nest_.extents[form_.key_axis], kTileKeys);
    LoopNest shape{{batches_, rows_, tiles, kTileKeys, elements}, kRowAxes, {}};
    if (is_along_keys) shape.extents.resize(--shape.outer_rank);
    if (is_along_keys && elements != 1) shape.extents[kRow] = elements;
    const std::vector<Expr> own = shape.axes();
    std::vector<Expr> axes(nest_.rank() + 1);
    for (const auto& [mask, position] :
         {std::pair{form_.batch_axes, own[kBatch]}, std::pair{form_.row_axes, own[kRow]}}) {
      std::vector<Expr> extents;
      for (int axis = 0; axis < nest_.outer_rank; ++axis)
        extents.push_back(((mask >> axis) & 1) != 0 ? nest_.extents[axis] : 1);
      const std::vector<Expr> coordinates = delinearize(position, extents);
      for (int axis = 0; axis < nest_.outer_rank; ++axis)
        axes[axis] = axes[axis] + coordinates[axis];
    }
    axes[form_.key_axis] = own[kTile] * kTileKeys + own[kKey];
    axes[form_.width_axis] = axes[form_.depth_axis] = own[is_along_keys ? kRow : kElement];
    return {from, std::move(shape), std::move(axes)};
  }

  // The function's own row of a tile, at its last axis.
  OpId access_tile(Body& body, OpKind kind, const Expr& offset, OpId value = kNoOp) const {
    const DType type = value == kNoOp ? type_ : body[value].dtype;
    return body.add({.kind = kind,
                     .dtype = type,
                     .args = {value, kNoOp, kNoOp},
                     .index = {offset},
                     .ref = tile_,
                     .stored = type});
  }

  static Expr last_axis(const LoopNest& nest) { return nest.axes()[nest.rank() - 1]; }

  void write_loader(const char* name, OpId operand, const Expr& elements,
                    bool is_along_keys = false) {
    NestPart part = start(nest_, elements, is_along_keys);
    part.copy({operand});
    access_tile(part.body(), OpKind::Store, last_axis(part.nest()), part[operand]);
    write_function(name, part.nest(), is_along_keys ? "count" : cat(elements), write_stores);
  }

  // Returns whether the operand lies along the keys, and so is loaded that way.
  bool write_tile_loader(const char* name, OpId operand, int element_axis) {
    const std::vector<Placement> placements = place(nest_);
    const std::vector<bool> needed = needed_by(nest_.body, {operand});
    const bool is_transposed =
        !ops_where(nest_.body, [&](OpId id) {
           const Op& op = nest_.body[id];
           return needed[id] && op.kind == OpKind::Load &&
                  walk_of(op, form_.key_axis, placements) == Walk::Contiguous &&
                  walk_of(op, element_axis, placements) == Walk::Scattered;
         }).empty();
    write_loader(name, operand, nest_.extents[element_axis], is_transposed);
    return is_transposed;
  }

  // Returns whether the keys that are not visible have a score of -inf, or a weight of zero. A row
  // of the second product follows that of the first.
  bool write_scores(bool has_softmax) {
    LoopNest masked = nest_;
    const Visibility visibility =
        has_softmax ? add_visibility(masked.body, form_.score, form_.product)
                    : Visibility{add_score_masks(masked.body, {form_.attend}, false).is_shown};
    NestPart mask = start(masked, 1, true);
    mask.copy({visibility.is_visible});
    access_tile(mask.body(), OpKind::Store, last_axis(mask.nest()), mask[visibility.is_visible]);
    write_function("sees", mask.nest(), "count", write_search);

    NestPart part = start(nest_, 1, true);
    const Expr key = last_axis(part.nest());
    part.copy(
        {form_.score}, [&](OpId id) { return nest_.body[id].kind == OpKind::Contract; },
        [&](OpId id) {
          return access_tile(part.body(), OpKind::Load,
                             id == form_.product ? key : key + kTileKeys);
        });
    access_tile(part.body(), OpKind::Store, key, part[form_.score]);
    write_function("score", part.nest(), "count", write_stores);
    return visibility.is_exact;
  }

  // The row of sums follows the other components, the first of them last.
  void write_results(const Expr& width) {
    NestPart part = start(nest_, width);
    const auto is_sum = [&](OpId id) {
      return id == form_.attend || nest_.body[id].kind == OpKind::Part;
    };
    part.copy(writes_of(nest_.body), is_sum, [&](OpId id) {
      const Expr offset = id == form_.attend ? last_axis(part.nest()) : Expr(-nest_.body[id].ref);
      return access_tile(part.body(), OpKind::Load, offset);
    });
    write_function("finish", part.nest(), cat(width), write_stores);
  }

  using RowWriter = void (*)(Scope&, BodyWriter&, const std::string& count);

  static void open_packs(Scope& scope, const std::string& count) {
    scope.open("for_packs(", count, ", [&](idx i", scope.packed().axis(), ", Lanes live) INLINED");
  }

  static void close_packs(Scope& scope) {
    scope.close();
    scope.line(");");
  }

  // Memory would idle while a few queries meet the keys that have arrived.
  static void prefetch_later_keys(Scope& scope) {
    const PackedNest& packed = scope.packed();
    for (const Op& op : packed.body()) {
      if (op.kind != OpKind::Load || op.index[0].mentions().loaded || packed.axis() != kElement)
        continue;
      const Expr step = packed.stride(op.index[0], kKey).value_or(0);
      if (step != 0 && packed.stride(op.index[0], kElement) == 1)
        scope.line("prefetch(&b", op.ref, "[", scope.index(op.index[0]), " + ",
                   scope.size(step * kKeysAhead), "]);");
    }
  }

  static void write_stores(Scope& scope, BodyWriter& body, const std::string& count) {
    std::vector<OpId> once, each;
    for (const OpId id : writes_of(scope.packed().body()))
      (scope.packed().is_packed(id) ? each : once).push_back(id);
    body.hoist(each, ~(uint64_t{1} << scope.packed().axis()));
    body.perform(once);
    if (each.empty()) return;
    open_packs(scope, count);
    prefetch_later_keys(scope);
    body.perform(each);
    close_packs(scope);
  }

  // Sets the tile's first element if a key is visible. A condition that is the same for the whole
  // tile, as a block mask is, comes first.
  static void write_search(Scope& scope, BodyWriter& body, const std::string& count) {
    const PackedNest& packed = scope.packed();
    const OpId store = writes_of(packed.body()).front(), is_visible = packed[store].args[0];
    std::vector<OpId> conditions{is_visible};
    while (!conditions.empty()) {
      const OpId id = conditions.back();
      conditions.pop_back();
      if (!packed.is_packed(id)) {
        body.compute(id);
        scope.line("if (!", scope.value(id), ") return;");
      } else if (packed[id].kind == OpKind::And) {
        conditions.insert(conditions.end(), {packed[id].args[0], packed[id].args[1]});
      }
    }
    body.hoist({store}, ~(uint64_t{1} << packed.axis()));
    scope.line("Lanes seen = 0;");
    open_packs(scope, count);
    scope.line("if (seen != 0) return;");
    body.compute(is_visible);
    scope.line("seen = live & lanes_where(", scope.value(is_visible), ");");
    close_packs(scope);
    scope.line("if (seen != 0) *b", packed[store].ref, " = 1;");
  }

  void write_function(const char* name, const LoopNest& given, const std::string& count,
                      RowWriter write_row) {
    const LoopNest nest = with_word_arithmetic(pruned(given), assumptions_.narrow_indices);
    const PackedNest packed(nest, Skeleton::Column, chip_);
    Scope scope(packed, assumptions_);
    BodyWriter body(scope);
    write_row(scope, body, count);

    SourceWriter head;
    head.open("INLINE void ", name,
              "(const i64* arguments, void* faults, idx i0, idx i1, idx i2, idx ",
              nest.rank() == kRowAxes ? "i3, " : "count, ", name_of(type_), "* b", tile_, ")");
    head.line("Fault& fault = *(Fault*)faults;");
    for (const std::string& declaration : buffers_) head.line(declaration);
    for (size_t i = 0; i < scope.parameters().size(); ++i) {
      head.line("const i64 p", i, " = arguments[",
                source_.buffers.size() + source_.parameters.size(), "];");
      source_.parameters.push_back(scope.parameters()[i]);
    }
    texts_[packed.lanes()] += cat(head.text(), scope.text(), "}\n");
    const bool is_apart = packed.lanes() != chip_.vector_bytes / byte_size(type_);
    functions_.push_back(is_apart ? cat("lanes", packed.lanes(), "::", name) : name);
  }

  const LoopNest& nest_;
  const AttentionNest form_;
  const Tiling& tiling_;
  const Assumptions assumptions_;
  const Chip& chip_;
  DType type_;
  int tile_;  // the buffer that stands for a row of a tile
  Expr batches_, rows_;
  KernelSource source_{};
  std::vector<std::string> buffers_, functions_;
  std::map<int, std::string> texts_;  // by lanes
};

}  // namespace

// On dense blocks the two are level, unless the library has matrix instructions for the type.
bool beats_fused_attention(const AttentionProblem& problem, const Chip& chip) {
  constexpr int64_t kFewQueries = 16, kManyKeys = 512;
  constexpr int64_t kFewestKeyElements = 1 << 12;  // that repay building a kernel
  if (nominal(problem.keys * problem.depth) < kFewestKeyElements) return false;
  return is_at_most(problem.queries, kFewQueries) ||
         (problem.is_masked && is_at_most(kManyKeys, problem.keys) &&
          !may_multiply_natively(problem.dtype, chip));
}

// The gradients take eight products where stored scores need four, which only long rows repay.
bool tiles_attention(const AttentionProblem& problem, const Chip& chip) {
  constexpr double kFewestScores = 1024 * 1024;
  return is_float(problem.dtype) && !may_multiply_natively(problem.dtype, chip) &&
         nominal(problem.queries * problem.keys) >= kFewestScores;
}

Tiling attention_tiling(const LoopNest& nest, const Workload& workload, const Chip& chip) {
  const AttentionNest form(nest);
  const Expr all_rows = points_of(nest, form.row_axes);
  const int64_t rows = std::max<int64_t>(evaluate(all_rows, workload.symbols), 1);
  const int64_t batches = evaluate(points_of(nest, form.batch_axes), workload.symbols);
  const int64_t row_bytes =
      (nest.extents[form.depth_axis] * (form.second_product == kNoOp ? 1 : 2) +
       nest.extents[form.width_axis])
          .constant() *
      byte_size(nest.body[form.attend].dtype);
  const int64_t most = std::min(kMostBlockRows, kBlockBytes / row_bytes);
  const int64_t blocks =
      std::max(ceil_quotient(rows, most), ceil_quotient(chip.cores, std::max<int64_t>(batches, 1)));
  // A bucket holds many numbers of rows.
  const int64_t block = all_rows.is_constant() ? ceil_quotient(rows, blocks) : most;
  const int64_t strip = ceil_quotient(block, ceil_quotient(block, kStripRows));
  return {.skeleton = Skeleton::Row,
          .persistent = true,
          .unroll = static_cast<int>(strip),
          .rows_each = static_cast<int>(ceil_quotient(block, strip) * strip)};
}

KernelSource emit_attention(const Phase& phase, const Assumptions& assumptions, const Chip& chip,
                            const std::string& name) {
  return AttentionWriter(phase, assumptions, chip).write(name);
}

}  // namespace ferrite::cpu
