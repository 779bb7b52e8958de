#include "codegen/tile_queue.h"
#include "sym/bounds.h"
#include "targets/cuda/attention/roles.h"

namespace ferrite::cuda {
namespace {

constexpr int kMapBaseUnit = 8;  // elements: 16 bytes, the least stride of a tensor map

class AttentionProducer : AttentionText {
 public:
  explicit AttentionProducer(const AttentionText& text) : AttentionText(text) {}

  void write() const {
    out.line("u32 step = 0, round = 0;");
    if (plan.needs_verdicts()) {
      write_loop_with_verdicts();
    } else {
      out.open("for (u32 item = blockIdx.x; item < ", items(), "; ++round)");
      write_item();
      write_next_item("item");
      out.close();
    }
    out.line("notes.await_free(step);");
    out.line("*reinterpret_cast<u32*>(notes.at(step)) = kNoItem;");
    out.line("notes.publish(step);");
    if (!plan.has_wgmma) out.line("ptx_await_copies();");
  }

 private:
  std::string items() const { return kernel.count(tiled.items()); }

  void write_next_item(const std::string& name) const {
    if (plan.ticket == kNoOp) return out.line(name, " = kNoItem;");
    out.line("if (lane == 0) ", name, " = ", kernel.tiling.programs[0], " + atomic_add(b",
             kernel.body[plan.ticket].ref, ", 1);");
    out.line(name, " = __shfl_sync(~0u, ", name, ", 0, 32);");
  }

  // A verdict is heard only after the next item's tiles are on their way, so that nothing stalls.
  void write_loop_with_verdicts() const {
    out.line("u32 fresh = blockIdx.x, repeated = kNoItem, doubted = kNoItem, heard = 0;");
    out.open("while (fresh < ", items(), " || repeated != kNoItem || heard < round)");
    out.line("const bool takes_every_key = repeated != kNoItem;");
    out.line(
        "const u32 item = takes_every_key ? repeated : fresh, earlier = doubted, due = round;");
    out.line("repeated = doubted = kNoItem;");
    out.open("if (item < ", items(), ")");
    write_item();
    out.line("if (walk.has_skipped) doubted = item;");
    out.line("++round;");
    out.open("if (!takes_every_key)");
    write_next_item("fresh");
    out.close();
    out.close();
    out.line("if (heard < due && verdicts.needs_every_key(heard++)) repeated = earlier;");
    out.close();
  }

  void write_item() const {
    write_item_coordinates();
    out.open("const auto judge = [&](const idx i", tiled.key_tile, ")");
    Strip state = strip(tiled.key, 1, 1, "_tile", {});
    state.run({plan.tile_state});
    out.line("return ", state.value(plan.tile_state),
             plan.needs_verdicts() ? cat(" | takes_every_key * ", kTileIsShown) : "", ";");
    out.close(";");
    out.line("TileWalk walk{u32(", kernel.count(tiled.nest.extents[tiled.key_tile]), ")};");
    out.line("walk.has_more(judge);");
    out.line("#pragma unroll 1");
    out.open("for (bool is_first = true, has_more = true; has_more; is_first = false, ++step)");
    out.line("const TileCode code = walk.take();");
    out.line("const idx i", tiled.key_tile, " = code / kTileUnit;");
    write_copies([](const AttentionOperand& x) { return x.is_streamed && x.is_contracted; });
    out.line("has_more = walk.has_more(judge);");
    write_note();
    out.open("if (is_first)");
    write_copies([](const AttentionOperand& x) { return !x.is_streamed; });
    out.close();
    write_copies([](const AttentionOperand& x) { return !x.is_contracted; });
    out.close();
  }

  void write_note() const {
    out.line("char* const note = notes.at(step);");
    out.line("notes.await_free(step);");
    write_noted_values(false);
    out.open("if (code & kIsMasked)");
    write_noted_values(true);
    out.close();
    out.line(
        "store_pack(reinterpret_cast<u32*>(note), Pack<u32, 2>{item, code | !has_more * "
        "kIsLast});");
    out.line("notes.publish(step);");
  }

  void write_noted_values(bool for_masks) const {
    std::vector<OpId> ids;
    for (const auto& value : plan.noted) {
      if (value.is_only_for_masks == for_masks) ids.push_back(value.id);
    }
    if (ids.empty()) return;
    const int packs = plan.tile_keys / kWarp;
    const std::string key = packs > 1 ? "lane + u * 32" : "lane";
    Strip values = strip(tiled.key, 1, packs, "_noted", {coordinate(tiled.key, key)});
    out.open();
    values.run(ids);
    out.open("UNROLL for (int u = 0; u < ", packs, "; ++u)");
    for (const auto& value : plan.noted) {
      if (value.is_only_for_masks != for_masks) continue;
      out.line(noted_array(value), "[", value.is_for_each_key ? key : "0",
               "] = ", values.value(value.id), ";");
    }
    out.close();
    out.close();
  }

  template <typename Test>
  void write_copies(const Test& test) const {
    for (int position = 0; position < plan.operands.all.size(); ++position) {
      const AttentionOperand& operand = plan.operands.all[position];
      if (!test(operand)) continue;
      const std::string channel = cat("c", position),
                        count = operand.is_streamed ? "step" : "round";
      out.line(channel, ".await_free(", count, ");");
      if (operand.source && plan.has_wgmma) {
        write_boxes(operand, *operand.source, channel, count);
      } else if (operand.source) {
        write_vectors(operand, *operand.source, channel, count);
      } else {
        write_elements(operand, channel, count);
      }
    }
  }

  // The map's last dimension stands for all the batch's axes, whatever their strides.
  void write_boxes(const AttentionOperand& operand, const AttentionOperand::Source& source,
                   const std::string& channel, const std::string& count) const {
    const int lines = plan.lines_of(operand), bytes = byte_size(plan.type);
    const Expr last = range_of(source.base).value_or(Range{}).high;
    kernel.tensor_maps[operand.id] = {
        source.buffer,
        bytes,
        0,
        {operand.length, operand.is_streamed ? tiled.keys : tiled.rows,
         floor_div(last, kMapBaseUnit) + 1},
        {source.stride, kMapBaseUnit},
        {kHalvesInALine, lines, 1}};
    const int slab_bytes = lines * kHalvesInALine * bytes;
    out.open("if (ptx_elect())");
    out.line("ptx_barrier_expect(", channel, ".full(", count, "), ", operand.slabs() * slab_bytes,
             ");");
    for (int slab = 0; slab < operand.slabs(); ++slab) {
      out.line("ptx_load_box(", channel, ".at(", count, ") + ", slab * slab_bytes, ", m",
               operand.id, ", ", slab * kHalvesInALine, ", i",
               operand.is_streamed ? tiled.key_tile : tiled.row_tile, " * ", lines, ", uidx(",
               index(source.base), ") / ", kMapBaseUnit, ", ", channel, ".full(", count, "));");
    }
    out.close();
  }

  void write_vectors(const AttentionOperand& operand, const AttentionOperand::Source& source,
                     const std::string& channel, const std::string& count) const {
    const int lines = plan.lines_of(operand);
    const Expr first =
        kernel.nest.axes()[operand.is_streamed ? tiled.key_tile : tiled.row_tile] * lines;
    out.line("copy_lines<", lines, ", ", operand.slabs(), ">(", channel, ".at(", count, "), b",
             source.buffer, " + (", index(source.base + first * source.stride), "), ",
             index(source.stride), ", ", operand.length, ", ",
             index((operand.is_streamed ? tiled.keys : tiled.rows) - first), ");");
    out.line("ptx_hold_for_copies(", channel, ".full(", count, "));");
    out.line(channel, ".publish(", count, ");");
  }

  void write_elements(const AttentionOperand& operand, const std::string& channel,
                      const std::string& count) const {
    constexpr int kLinesAtOnce = 4;
    const int lines = plan.lines_of(operand), axis = operand.is_streamed ? tiled.key : tiled.row;
    out.line("#pragma unroll 1");
    out.open("for (u32 part = 0; part < ", lines / kLinesAtOnce * operand.slabs() * 2, "; ++part)");
    out.line("const u32 line = part % ", lines / kLinesAtOnce, " * ", kLinesAtOnce,
             ", element = part / ", lines / kLinesAtOnce, " * 32 + lane;");
    const std::string live = all_of({cat("element < ", operand.length), exists(axis, "line + u")});
    Strip elements = strip(
        axis, 1, kLinesAtOnce, "_copy",
        {cat("const idx i", axis, " = line + u, i", operand.element_axis, " = element;")}, live);
    elements.run({operand.id});
    out.open("UNROLL for (int u = 0; u < ", kLinesAtOnce, "; ++u)");
    out.line("swizzled_half(", channel, ".at(", count, "), ", lines,
             ", line + u, element) = ", live, " ? ",
             narrowed(plan.type, elements.value(operand.id)), " : 0;");
    out.close();
    out.close();
    if (plan.has_wgmma) out.line("ptx_publish_shared();");
    out.line(channel, ".publish(", count, ");");
  }
};

}  // namespace

void write_attention_producer(const AttentionText& text) { AttentionProducer(text).write(); }

}  // namespace ferrite::cuda
