#include "targets/cuda/matmul/epilogue.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "targets/cuda/emit/pack_loop.h"

namespace ferrite::cuda {
namespace {

constexpr int kPair = 2;
constexpr int kDrawsTogether = 4;
// Instructions in all of a thread's pieces, beyond which a loop builds sooner and runs as fast.
constexpr int kMostUnrolledEpilogue = 2048;

const char* const kPairRow = "quad + u % 2 * 8";
const char* const kPairColumn = "u / 2 * 8 + member * 2";

bool is_among(const std::vector<TiledAccess>& accesses, OpId id) {
  return std::ranges::count(accesses, id, &TiledAccess::id) > 0;
}

}  // namespace

GemmEpilogue::GemmEpilogue(GemmText& text)
    : text_(text),
      kernel_(text.kernel),
      out_(text.out),
      gemm_(text.gemm),
      shape_(text.shape),
      shared_(text.shared),
      pieces_(piece_count(gemm_, shape_)),
      rows_{{kernel_.nest, 1 << kRowAxis}, "piece_row", shape_.rows * shape_.cluster},
      columns_{{kernel_.nest, 1 << kColumnAxis}, "piece_column", text.width()} {
  for (const auto* accesses : {&gemm_.loads, &gemm_.stores}) {
    for (const TiledAccess& access : *accesses)
      text.add_map(access, shape_.piece_columns, kWarpRows);
  }
}

std::string GemmEpilogue::barriers() const {
  return cat("staging_barriers + ", text_.part * kConsumerWarps * kMostLoadSlots);
}

void GemmEpilogue::init_barriers() {
  if (gemm_.loads.empty()) return;
  out_.line("for (int i = 0; i < ", kConsumerWarps * shared_.load_slots, "; ++i) ptx_barrier_init(",
            barriers(), " + i, 1);");
}

void GemmEpilogue::declare() {
  out_.line("const u32 member = lane % ", kMembers, ", quad = lane / ", kMembers, ";");
  if (gemm_.stores.empty() && gemm_.loads.empty()) return;
  out_.line("char* const staging = shared + ", shared_.staging, " + (warp - ", kWarpgroupWarps,
            ") * ", shared_.warp_bytes, ";");
  out_.line("Ring<", shared_.store_slots, "> stored;");
  if (gemm_.loads.empty()) return;
  out_.line("u64* const arrived = ", barriers(), " + (warp - ", kWarpgroupWarps, ") * ",
            shared_.load_slots, ";");
  out_.line("Ring<", shared_.load_slots, "> loaded;");
}

void GemmEpilogue::locate(const std::string& piece) {
  const int across = pieces_across(gemm_, shape_);
  out_.line("const u32 piece_row = first_row + own_rows + ", piece, " / ", across, " * ",
            kWgmmaRows, " + warp % ", kWarpgroupWarps, " * ", kWarpRows, ";");
  out_.line("const u32 piece_column = first_column + ", piece, " % ", across, " * ",
            shape_.piece_columns, ";");
}

std::string GemmEpilogue::ring_box(const TiledAccess& access, int ring,
                                   const std::string& slot) const {
  return cat("staging + ", ring, " + ", slot, " * ", box_bytes(kernel_.body[access.id], shape_));
}

std::string GemmEpilogue::pair_type(const TiledAccess& access) const {
  return cat("staged_pair<", name_of(kernel_.body[access.id].stored), ", ", shape_.piece_columns,
             ">");
}

void GemmEpilogue::load_piece(const std::string& slot) {
  int bytes = 0;
  for (const TiledAccess& load : gemm_.loads) bytes += box_bytes(kernel_.body[load.id], shape_);
  out_.line("ptx_barrier_expect(arrived + ", slot, ", ", bytes, ");");
  for (size_t i = 0; i < gemm_.loads.size(); ++i) {
    out_.line(kernel_.tiling.streaming ? "ptx_load_box_once(" : "ptx_load_box(",
              ring_box(gemm_.loads[i], shared_.loads[i], slot), ", ",
              text_.box(gemm_.loads[i], "piece_column", "piece_row"), ", arrived + ", slot, ");");
  }
}

// The first pieces fill the ring, and unless they are streamed the rest come as far as the
// second-level cache.
void GemmEpilogue::start_loads() {
  out_.line("const idx i", int{kBatchAxis}, " = batch;");
  hoist_loads();
  prefetch_vectors();
  if (gemm_.loads.empty()) return;
  out_.open("if (ptx_elect())");
  out_.open("UNROLL for (u32 piece = 0; piece < ", pieces_, "; ++piece)");
  locate("piece");
  out_.open("if (piece < ", shared_.load_slots, ")");
  out_.line("const u32 slot = (loaded.slot + piece) % ", shared_.load_slots, ";");
  load_piece("slot");
  out_.line("continue;");
  out_.close();
  if (!kernel_.tiling.streaming) {
    for (const TiledAccess& load : gemm_.loads)
      out_.line("ptx_prefetch_box(", text_.box(load, "piece_column", "piece_row"), ");");
  }
  out_.close();
  out_.close();
  out_.line("__syncwarp();");
}

// What each piece would load again, such as a row's scale or its angles of rotation, waits in
// registers through the main loop.
void GemmEpilogue::hoist_loads() {
  const Body& body = kernel_.body;
  const std::vector<bool> epilogue = gemm_.epilogue(body);
  const Expr next = kernel_.nest.axes()[kColumnAxis] + shape_.piece_columns;
  int spare = kMostHeldRegisters - sum_registers(gemm_, shape_);
  std::vector<OpId> loads;
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    if (!epilogue[id] || op.kind != OpKind::Load || !op.inputs().empty()) continue;
    const Expr& index = op.index[0];
    const int words = index.uses_axis(kColumnAxis)
                          ? shape_.piece_columns / 4 * std::max(byte_size(op.stored) / 2, 1)
                          : 2;
    if (words > spare || substitute_axis(index, kColumnAxis, next) != index ||
        (shape_.row_blocks() > 1 && index.uses_axis(kRowAxis))) {
      continue;
    }
    spare -= words;
    loads.push_back(id);
  }
  if (loads.empty()) return;
  locate("0");
  Strip strip(kernel_, points());
  strip.fetch(loads);
  for (const OpId id : loads) hoisted_[id] = strip.value(id);
}

// A bias or a scale would otherwise miss the first-level cache in every piece. The warp's lanes
// spread along the diagonal of its rows and the tile's columns.
void GemmEpilogue::prefetch_vectors() {
  const Body& body = kernel_.body;
  const std::vector<bool> epilogue = gemm_.epilogue(body);
  Lines prefetches;
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    if (!epilogue[id] || op.kind != OpKind::Load || !op.inputs().empty() ||
        is_among(gemm_.loads, id) || hoisted_.contains(id)) {
      continue;
    }
    const std::string offset =
        kernel_.indices.print(op.index[0], [](const AtomNode& axis) { return cat("i", axis.id); });
    prefetches.push_back(cat("ptx_prefetch_near(&b", op.ref, "[", offset, "]);"));
  }
  if (prefetches.empty()) return;
  out_.open();
  locate(cat("lane * ", pieces_, " / ", kWarp));
  kernel_.write(rows_.coordinates(kernel_, cat("lane % ", kWarpRows)));
  kernel_.write(columns_.coordinates(kernel_, cat("lane % 2 * ", shape_.piece_columns - 1)));
  kernel_.write(prefetches);
  out_.close();
}

Points GemmEpilogue::points() const {
  Points points{.packing = Packing(kernel_.nest, kernel_.assumptions, kColumnAxis, kPair),
                .packs = kWarpRows * shape_.piece_columns / (kWarp * kPair)};
  points.coordinates = rows_.coordinates(kernel_, cat("idx(", kPairRow, ")"));
  for (std::string& line : columns_.coordinates(kernel_, cat("idx(", kPairColumn, ")"), kPair))
    points.coordinates.push_back(std::move(line));
  return points;
}

void GemmEpilogue::write() {
  const int each = kWarpRows * shape_.piece_columns / kWarp;
  const bool unrolls =
      gemm_.epilogue_instructions(kernel_.body) * each * pieces_ <= kMostUnrolledEpilogue;
  out_.line("#pragma unroll ", unrolls ? pieces_ : 1);
  out_.open("for (u32 piece = 0; piece < ", pieces_, "; ++piece)");
  locate("piece");
  out_.line(name_of(kernel_.body[gemm_.dots[0]].dtype), " own[", gemm_.dots.size(), "][", each,
            "];");
  out_.line("take_piece(own, sums, piece);");
  evaluate();
  out_.close();
}

// Philox gives four draws at once, and a thread has only two neighbouring columns. So each of two
// members draws for one of their two rows, and they swap halves.
void GemmEpilogue::draw_together(Strip& strip, OpId id) {
  const Op& op = kernel_.body[id];
  const Points points = strip.points();
  strip.run({op.args[0]});
  const std::string number =
      kernel_.indices.print(op.index[0], [](const AtomNode& axis) { return cat("i", axis.id); });
  out_.line("f32 draws", id, "[", points.packs, "][2];");
  out_.open("UNROLL for (int u = 0; u < ", points.packs, "; u += 2)");
  kernel_.write(rows_.coordinates(kernel_, "idx(quad + member % 2 * 8)"));
  kernel_.write(columns_.coordinates(kernel_, "idx(u / 2 * 8 + member / 2 * 4)", kDrawsTogether));
  out_.line("share_draws(draws", id, "[u], draws", id, "[u + 1], draw_pack<4>(",
            strip.value(op.args[0]), ", ", number, ", ", op.integer, "u));");
  out_.close();
  strip.define(id, cat("draws", id, "[u][l]"));
}

void GemmEpilogue::evaluate() {
  const Body& body = kernel_.body;
  Strip strip(kernel_, points());
  for (size_t i = 0; i < gemm_.dots.size(); ++i)
    strip.define(gemm_.dots[i], cat("own[", i, "][2 * u + l]"));
  for (const TiledAccess& load : gemm_.loads)
    strip.define(load.id, widened(body[load.id].stored, cat("r", load.id, "[u][l]")));
  for (const auto& [id, value] : hoisted_) strip.define(id, value);
  if (gemm_.addend) strip.define(gemm_.addend->dot, "0.0f");  // the first sum holds it
  text_.define_group(strip);
  const Packing fours(kernel_.nest, kernel_.assumptions, kColumnAxis, kDrawsTogether);
  for (OpId id = 0; id < body.size(); ++id) {
    if (body[id].kind == OpKind::Random && kernel_.placements[body[id].args[0]].axes == 0 &&
        !body[id].index[0].mentions().loaded && fours.is_aligned(id, kDrawsTogether) &&
        kernel_.assumptions.divides(kDrawsTogether, kernel_.nest.extents[kColumnAxis])) {
      draw_together(strip, id);
    }
  }
  std::vector<OpId> roots, row_sums, column_reductions;
  for (const OpId id : writes_of(body)) {
    const OpId value = body[id].args[0];
    const bool sums_rows = body[value].kind == OpKind::SumOverRows;
    const bool reduces = sums_rows || body[value].kind == OpKind::ReduceColumns;
    if (reduces) (sums_rows ? row_sums : column_reductions).push_back(id);
    const OpId root = reduces ? body[value].args[0] : is_among(gemm_.stores, id) ? value : id;
    if (std::ranges::count(roots, root) == 0) roots.push_back(root);
  }
  if (!gemm_.loads.empty()) out_.line("ptx_barrier_wait(arrived + loaded.slot, loaded.parity);");
  for (size_t i = 0; i < gemm_.loads.size(); ++i) {
    const TiledAccess& load = gemm_.loads[i];
    const int packs = strip.points().packs;
    out_.line("Pack<", name_of(body[load.id].stored), ", 2> r", load.id, "[", packs, "];");
    out_.line("UNROLL for (int u = 0; u < ", packs, "; ++u) r", load.id, "[u] = ", pair_type(load),
              "(", ring_box(load, shared_.loads[i], "loaded.slot"), ", u);");
  }
  strip.run(roots, exists());
  store_piece(strip);
  for (const OpId store : row_sums) sum_rows(strip, store);
  for (const OpId store : column_reductions) reduce_columns(strip, store);
}

std::string GemmEpilogue::exists() const {
  return all_of({rows_.holds(kernel_, kPairRow), columns_.holds(kernel_, kPairColumn)});
}

// A piece's rows are one block of the SumOverRows.
void GemmEpilogue::sum_rows(const Strip& strip, OpId store) {
  const OpId sum = kernel_.body[store].args[0];
  const int packs = strip.points().packs;
  out_.open();
  out_.line("f32 totals[", packs, "];");
  out_.open("UNROLL for (int u = 0; u < ", packs, "; ++u) UNROLL for (int l = 0; l < 2; ++l)");
  const std::string term = strip.value(kernel_.body[sum].args[0]), live = exists();
  out_.line("const f32 term = ", live.empty() ? term : cat(live, " ? ", term, " : 0.0f"), ";");
  out_.line("totals[u / 2 * 2 + l] = u % 2 == 0 ? term : totals[u / 2 * 2 + l] + term;");
  out_.close();
  out_.line("sum_over_quads(totals);");
  Points points{.packing = Packing(kernel_.nest, kernel_.assumptions, kColumnAxis, 1),
                .packs = packs / kQuads};
  const std::string u = points.packs > 1 ? "u" : "0";
  const std::string place = cat("(quad * ", points.packs, " + ", u, ")");
  const std::string column = cat("idx(", place, " / 2 * 8 + member * 2 + ", place, " % 2)");
  points.coordinates = rows_.coordinates(kernel_, "");
  for (std::string& line : columns_.coordinates(kernel_, column))
    points.coordinates.push_back(std::move(line));
  Strip totals(kernel_, std::move(points));
  totals.define(sum, cat("totals[", u, "]"));
  totals.run({store}, all_of({rows_.holds(kernel_, ""), columns_.holds(kernel_, column)}));
  out_.close();
}

// A quad holds a block's columns, in each of its two rows. A block of many rows is a whole piece's.
void GemmEpilogue::reduce_columns(const Strip& strip, OpId store) {
  const OpId id = kernel_.body[store].args[0];
  const Op& op = kernel_.body[id];
  const std::string_view merge = name_of(op.reducer() == Reducer::Sum ? OpKind::Add : OpKind::Max);
  const int blocks = shape_.piece_columns / static_cast<int>(op.integer);
  const int packs = strip.points().packs, each = packs / blocks;
  out_.open();
  const bool joins_rows = op.index[0] != 1;
  FERRITE_ASSERT(!joins_rows || op.index[0] == kWarpRows);
  const int rows = joins_rows ? 1 : 2;  // of totals
  const std::string live = joins_rows ? rows_.holds(kernel_, kPairRow) : "";
  const std::string term = strip.value(op.args[0]);
  const std::string identity = literal({.real = op.reducer() == Reducer::Sum ? 0.0 : -INFINITY});
  out_.line("f32 totals[", rows * blocks, "];");
  out_.open("UNROLL for (int u = 0; u < ", packs, "; ++u) UNROLL for (int l = 0; l < 2; ++l)");
  out_.line("const f32 term = ", live.empty() ? term : cat(live, " ? ", term, " : ", identity),
            ";");
  out_.line("f32& total = totals[u / ", each, " * ", rows, " + u % ", rows, "];");
  out_.line("total = u % ", each, " < ", rows, " && l == 0 ? term : ", merge, "(total, term);");
  out_.close();
  out_.line("merge_over_lanes<", joins_rows ? kWarp : kMembers,
            ">(totals, [](f32 a, f32 b) { return ", merge, "(a, b); });");
  const std::string u = rows * blocks > 1 ? "u" : "0";
  const std::string row = joins_rows ? "0" : kPairRow,
                    column = cat(u, " / ", rows, " * ", op.integer);
  Points points{.packing = Packing(kernel_.nest, kernel_.assumptions, kColumnAxis, 1),
                .packs = rows * blocks};
  points.coordinates = rows_.coordinates(kernel_, cat("idx(", row, ")"));
  for (std::string& line : columns_.coordinates(kernel_, cat("idx(", column, ")")))
    points.coordinates.push_back(std::move(line));
  Strip totals(kernel_, std::move(points));
  totals.define(id, cat("totals[", u, "]"));
  totals.run({store}, all_of({joins_rows ? "lane == 0" : "member == 0", rows_.holds(kernel_, row),
                              columns_.holds(kernel_, column)}));
  out_.close();
}

// Once a piece has been written out, the warp has also read its loads, whose slot is then refilled.
void GemmEpilogue::store_piece(const Strip& strip) {
  if (gemm_.stores.empty() && gemm_.loads.empty()) return;
  const int packs = strip.points().packs;
  for (const TiledAccess& store : gemm_.stores) {
    const Op& op = kernel_.body[store.id];
    out_.line("Pack<", name_of(op.stored), ", 2> s", store.id, "[", packs, "];");
    out_.open("UNROLL for (int u = 0; u < ", packs, "; ++u)");
    out_.line(name_of(computed(op.stored)), " pair[2];");
    out_.line("UNROLL for (int l = 0; l < 2; ++l) pair[l] = ", strip.value(op.args[0]), ";");
    out_.line("s", store.id, "[u] = ", packed(op.stored, "pair"), ";");
    out_.close();
  }
  out_.line("ptx_await_store_reads(", shared_.store_slots - 1, ");");
  out_.line("__syncwarp();");
  for (size_t i = 0; i < gemm_.stores.size(); ++i) {
    const TiledAccess& store = gemm_.stores[i];
    out_.line("UNROLL for (int u = 0; u < ", packs, "; ++u) ", pair_type(store), "(",
              ring_box(store, shared_.stores[i], "stored.slot"), ", u) = s", store.id, "[u];");
  }
  out_.line("ptx_publish_shared();");
  out_.line("__syncwarp();");
  out_.open("if (ptx_elect())");
  for (size_t i = 0; i < gemm_.stores.size(); ++i) {
    out_.line(kernel_.tiling.streaming ? "ptx_store_box_once(" : "ptx_store_box(",
              ring_box(gemm_.stores[i], shared_.stores[i], "stored.slot"), ", ",
              text_.box(gemm_.stores[i], "piece_column", "piece_row"), ");");
  }
  out_.line("ptx_commit_stores();");
  if (!gemm_.loads.empty() && shared_.load_slots < pieces_) {
    out_.open("if (const u32 later = piece + ", shared_.load_slots, "; later < ", pieces_, ")");
    locate("later");
    load_piece("loaded.slot");
    out_.close();
  }
  out_.close();
  out_.line("__syncwarp();");
  out_.line("stored.advance();");
  if (!gemm_.loads.empty()) out_.line("loaded.advance();");
}

// The next matmul of the launch needs only the staging back.
void GemmEpilogue::finish(bool is_last) {
  if (is_last) return out_.line("ptx_await_stores();");
  kernel_.write({"ptx_await_store_reads(0);", "__syncwarp();"});
}

}  // namespace ferrite::cuda
