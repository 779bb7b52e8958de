#include <bit>
#include <numbers>

#include "ir/attention_nest.h"
#include "sym/interval.h"
#include "targets/cuda/attention/products.h"
#include "targets/cuda/attention/roles.h"

namespace ferrite::cuda {
namespace {

constexpr int64_t kMostSummedKeys = 1 << 24;

std::string float_text(double value) { return literal({.real = value}); }

class AttentionConsumer : AttentionText {
 public:
  explicit AttentionConsumer(const AttentionText& text)
      : AttentionText(text),
        sums_(static_cast<int>(tiled.sums.size())),
        scores_(plan.tile_keys / 2),
        takes_turns_(plan.has_wgmma && !(tiled.has_softmax() && kernel.tiling.unroll > 1)),
        loads_early_(plan.has_wgmma && plan.loads_only_packed_masks()),
        places_{kernel.assumptions.divides(2, tiled.keys) ? 2 : 1} {}

  void write() {
    out.line("const u32 own_warp = warp - ", producer_warps(plan.has_wgmma),
             ", consumer = own_warp / 4;");
    out.line("const u32 own_row = own_warp * 16 + lane / 4, member = lane % 4;");
    if (takes_turns_) out.line("u32 turn = consumer ^ 1;");
    out.open("for (u32 step = 0, round = 0;; ++round)");
    out.line("notes.await_full(step);");
    out.line("const u32 item = __shfl_sync(~0u, *reinterpret_cast<u32*>(notes.at(step)), 0, 32);");
    out.line("if (item == kNoItem) break;");
    write_item_coordinates();
    write_item_start();
    kernel.tiling.unroll > 1 ? write_overlapped_steps() : write_steps();
    if (plan.needs_verdicts()) write_verdict();
    write_attention_results(*this);
    out.close();
  }

 private:
  void write_item_start() {
    Strip rows = strip(tiled.key, 1, 2, "_row", {coordinate(tiled.row, "own_row + u * 8")});
    rows.run(plan.row_values);
    for (const OpId id : plan.row_values) {
      out.line(name_of(kernel.body[id].dtype), " of_row", id, "[2];");
      out.line("UNROLL for (int u = 0; u < 2; ++u) of_row", id, "[u] = ", rows.value(id), ";");
    }
    for (int n = 0; n < sums_; ++n) {
      out.line("f32 sums", n, "[", plan.columns / 2, "] = {};");
      out.line("u32 weights", n, "[", scores_ / 2, "];");
    }
    if (tiled.has_softmax()) {
      const int64_t keys = std::min(interval_of(tiled.keys).high, kMostSummedKeys);
      out.line("RowSoftmax<",
               plan.type == DType::F16 ? 0 : std::bit_width(static_cast<uint64_t>(keys - 1)),
               "> softmax;");
    }
    out.line("TileCode code;");
    for (const int left : plan.operands.lefts) out.line("c", left, ".await_full(round);");
  }

  // The consumers issue their products in turn, so that one's softmax runs beside the other's. A
  // forward that overlaps its own steps is faster without.
  void take_turn() const {
    if (takes_turns_) kernel.write({"ptx_barrier_wait(turns + consumer, turn);", "turn ^= 1;"});
  }
  void pass_turn() const {
    if (takes_turns_) out.line("if (lane == 0) ptx_barrier_arrive(turns + (consumer ^ 1));");
  }

  void write_steps() const {
    take_turn();
    out.line("#pragma unroll 1");
    out.open("do");
    start_step();
    issue_contracts(*this);
    pass_turn();
    write_terms(0);
    finish_weights();
    take_turn();
    issue_sums(*this, "step");
    finish_sums("step");
    out.line("++step;");
    out.close(" while (!(code & kIsLast));");
    pass_turn();
  }

  // A step's softmax also runs beside the same consumer's sums of the step before.
  void write_overlapped_steps() const {
    for (const bool is_first : {true, false}) {
      if (!is_first) out.line("#pragma unroll 1");
      is_first ? out.open() : out.open("while (!(code & kIsLast))");
      start_step();
      take_turn();
      issue_contracts(*this);
      if (!is_first) issue_sums(*this, "step - 1");
      pass_turn();
      write_terms(is_first ? 0 : 1);
      if (!is_first) {
        write_scheduling_barrier(cat("c", plan.operands.values[0]), "step - 1");
        finish_sums("step - 1");
      }
      finish_weights();
      out.line("++step;");
      out.close();
    }
    take_turn();
    issue_sums(*this, "step - 1");
    pass_turn();
    finish_sums("step - 1");
  }

  // This wait is over at once. Its loop keeps the assembler from moving a wait for wgmma up.
  void write_scheduling_barrier(const std::string& channel, const std::string& step) const {
    out.line(channel, ".await_full(", step, ");");
  }

  void start_step() const {
    for (size_t n = 0; n < tiled.contracts.size(); ++n)
      out.line("f32 products", n, "[", scores_, "];");
    out.line("char* const note = notes.at(step);");
  }

  void read_note() const {
    out.line("notes.await_full(step);");
    out.line("code = __shfl_sync(~0u, reinterpret_cast<u32*>(note)[1], 0, 32);");
    out.line("const idx i", tiled.key_tile, " = code / kTileUnit;");
  }

  void finish_contracts(int pending) const {
    await_contracts(*this, pending);
    for (size_t n = 0; n < plan.operands.all.size(); ++n) {
      const AttentionOperand& operand = plan.operands.all[n];
      if (!operand.is_streamed) out.line("if (code & kIsLast) c", n, ".release(round);");
      if (operand.is_streamed && !operand.is_weighed) out.line("c", n, ".release(step);");
    }
  }

  void finish_sums(const std::string& step) const {
    await_sums(*this);
    for (size_t n = 0; n < plan.operands.all.size(); ++n) {
      if (plan.operands.all[n].is_weighed) out.line("c", n, ".release(", step, ");");
    }
  }

  // A packed mask is on its way while the products are being made. A bias takes too many registers.
  void write_terms(int pending) const {
    read_note();
    if (!loads_early_) finish_contracts(pending);
    for (int n = 0; n < sums_; ++n) out.line("f32 terms", n, "[", scores_, "];");
    const bool has_masked_tiles = plan.masked_terms != plan.clear_terms;
    if (has_masked_tiles) {
      plan.has_clear_tiles() ? out.open("if (code & kIsMasked)") : out.open();
      write_terms_of_tile(true, pending);
      out.close();
    }
    if (plan.has_clear_tiles() || !has_masked_tiles) {
      has_masked_tiles ? out.open("else") : out.open();
      write_terms_of_tile(false, pending);
      out.close();
    }
    if (plan.kept == kNoOp) out.line("notes.release(step);");
    write_absent_keys();
    if (tiled.has_softmax())
      out.line("softmax.weigh(terms0, ", float_text(plan.scale * std::numbers::log2e), ");");
    if (plan.kept != kNoOp) write_dropout();
    if (kernel.tiling.unroll == 1) return;
    for (int n = 0; n < sums_; ++n) out.line("pin_all(terms", n, ");");
  }

  // Those past the end, and all of the tile that an item with no keys is given.
  void write_absent_keys() const {
    const bool is_ragged = mod(tiled.keys, plan.tile_keys) != 0;
    if (!is_ragged && !plan.skips_tiles()) return;
    const std::string rest = is_ragged ? cat(kernel.indices.size(tiled.keys), " - i",
                                             tiled.key_tile, " * ", plan.tile_keys)
                                       : cat(plan.tile_keys);
    out.open("if (const idx present = code & kIsHidden ? 0 : ", rest, "; present < ",
             plan.tile_keys, ")");
    for (int n = 0; n < sums_; ++n)
      out.line("keep_columns(terms", n, ", present, ",
               float_text(tiled.has_softmax() ? -HUGE_VAL : 0), ");");
    out.close();
  }

  // A thread's points of a tile, with the values that it already holds.
  Strip tile_points(const std::string& suffix) const {
    const int lanes = places_.lanes;
    Strip points = strip(
        tiled.key, lanes, scores_ / lanes, suffix,
        {coordinate(tiled.row, places_.row()), coordinate(tiled.key, places_.column(), lanes)});
    const Packing& packing = points.points().packing;
    for (size_t n = 0; n < tiled.contracts.size(); ++n) {
      const OpId id = tiled.contracts[n];
      points.define(id, cat("products", n, "[", places_.element(packing.varies(id)), "]"));
    }
    for (const OpId id : plan.row_values)
      points.define(id, cat("of_row", id, "[", places_.half(), "]"));
    for (const auto& value : plan.noted) {
      const std::string array = noted_array(value);
      points.define(value.id, value.is_for_each_key
                                  ? cat("load_pack<2>(", array, " + ", places_.pair(), ")[(",
                                        places_.element(packing.varies(value.id)), ") % 2]")
                                  : cat(array, "[0]"));
    }
    return points;
  }

  void write_dropout() const {
    Strip points = tile_points("_kept");
    points.run({plan.kept});
    const std::string term = cat("terms0[", places_.element(), "]");
    out.open("UNROLL for (int u = 0; u < ", scores_ / places_.lanes, "; ++u)");
    out.line("UNROLL for (int l = 0; l < ", places_.lanes, "; ++l) ", term, " = ",
             points.value(plan.kept), " ? ", term, " : 0.0f;");
    out.close();
    out.line("notes.release(step);");
  }

  void write_terms_of_tile(bool is_masked, int pending) const {
    const std::vector<OpId>& terms = is_masked ? plan.masked_terms : plan.clear_terms;
    const int lanes = places_.lanes;
    Strip points = tile_points("_s");
    for (const auto& [id, holds] : plan.known_if_masked) {
      if (is_masked) points.define(id, holds ? "true" : "false");
    }
    // Eager rounds the product to bf16, which is four times the error of the hardware's tanh.
    if (plan.type == DType::BF16 && kernel.body.has(OpKind::Tanh))
      out.line("const auto f_tanh_relaxed = [](f32 x) { return ptx_tanh(x); };");
    if (loads_early_) {
      points.fetch(plan.score_loads(terms));
      write_scheduling_barrier("notes", "step");
      finish_contracts(pending);
    }
    points.run(terms);
    out.open("UNROLL for (int u = 0; u < ", scores_ / lanes, "; ++u)");
    for (int n = 0; n < sums_; ++n) {
      out.line("UNROLL for (int l = 0; l < ", lanes, "; ++l) terms", n, "[", places_.element(),
               "] = ", points.value(terms[n]), ";");
    }
    out.close();
  }

  void finish_weights() const {
    if (tiled.has_softmax()) out.line("softmax.rescale(sums0);");
    for (int n = 0; n < sums_; ++n) {
      out.line("UNROLL for (int w = 0; w < ", scores_ / 2, "; ++w) weights", n, "[w] = ptx_narrow_",
               name_of(plan.type), "x2(terms", n, "[2 * w], terms", n, "[2 * w + 1]);");
    }
  }

  void write_verdict() const {
    const std::string least = float_text(tiled.masks.fill + kWeightlessGap);
    const auto is_low = [&](int half) {
      return all_of({exists(tiled.row, cat("own_row + ", 8 * half)),
                     cat("softmax.peak[", half, "] <= ", least)});
    };
    out.line("verdicts.give(round, own_warp, ", is_low(0), " || ", is_low(1), ");");
  }

  int sums_, scores_;  // how many there are, the latter in a thread
  bool takes_turns_, loads_early_;
  FragmentPlaces places_;
};

}  // namespace

void write_attention_consumer(const AttentionText& text) { AttentionConsumer(text).write(); }

}  // namespace ferrite::cuda
