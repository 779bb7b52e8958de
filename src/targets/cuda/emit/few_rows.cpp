#include <algorithm>
#include <map>
#include <numeric>

#include "codegen/pieces.h"
#include "codegen/word_arithmetic.h"
#include "ir/contraction.h"
#include "support/error.h"
#include "support/integer.h"
#include "sym/interval.h"
#include "targets/cuda/emit/skeletons.h"
#include "targets/cuda/emit/tile_results.h"

namespace ferrite::cuda {
namespace {

// More activations than this are loaded as they are needed, mostly from the first-level cache.
constexpr int kMostEarlyWords = 32;

class FewRowsWriter {
 public:
  FewRowsWriter(KernelText& kernel, Contraction contraction)
      : kernel_(kernel),
        nest_(kernel.nest),
        out_(kernel.out),
        contraction_(std::move(contraction)),
        layout_(WarpLayout::of(kernel.tiling)),
        type_(nest_.body[contraction_.dots[0]].stored),
        batches_(nest_, nest_.outer_mask() & ~contraction_.row_axes & ~contraction_.column_axes),
        rows_{{nest_, contraction_.row_axes}, "first_row", layout_.rows},
        columns_{{nest_, contraction_.column_axes}, "first_column", layout_.block_columns()},
        depth_{{nest_, nest_.inner_mask()}, "start", layout_.step()},
        height_(layout_.held_rows(rows_.group.points())) {}

  // Blocks that share weights are neighbours, so that the second-level cache serves all but one.
  Expr place_block() {
    const Expr row_blocks = ceil_div(rows_.group.points(), layout_.rows);
    const Expr column_blocks = ceil_div(columns_.group.points(), columns_.grain);
    declare_thread_roles(kernel_);
    declare_block_numbers(kernel_, {{"row_block", row_blocks},
                                    {"slice", nest_.slices},
                                    {"column_block", column_blocks},
                                    {"batch", batches_.points()}});
    kernel_.write(kernel_.coordinates("batch", batches_.axes, batches_.extents));
    out_.line("const idx i", nest_.rank(), " = slice;");
    out_.line("const uidx first_row = row_block * ", layout_.rows,
              ", first_column = column_block * ", columns_.grain, ";");
    out_.line("const uidx depth_warp = warp % ", layout_.depth_warps,
              ", own_columns = first_column + warp / ", layout_.depth_warps, " * ", layout_.columns,
              ";");
    out_.line("const uidx first_step = (slice * ", layout_.depth_warps, " + depth_warp) * ",
              layout_.step(), ";");
    out_.line("__shared__ f32 parts[", contraction_.dots.size(), "][", layout_.depth_warps, "][",
              height_, "][", columns_.grain + kSharedPadding, "];");
    return row_blocks * nest_.slices * column_blocks * batches_.points();
  }

  // Unlike a load, a prefetch is right even if an earlier kernel is still writing the weights.
  void prefetch_weights() {
    out_.line("#pragma unroll 1");
    out_.open("for (uidx start = first_step, left = ", kernel_.tiling.prefetch, "; left > 0 && ",
              has_step(), "; --left, ", next_step(), ")");
    weight_fragment().prefetch_if("", contraction_.weights);
    out_.close();
  }

  void write_products() {
    const FragmentShape shape = weight_shape();
    Fragment weights = weight_fragment();
    Fragment activations(kernel_, "_x", rows_, depth_,
                         {layout_.rows / kQuads, shape.run, shape.runs}, false);
    TileResults results(kernel_, rows_, height_, columns_, columns_.grain, contraction_.dots);
    results.fetch();
    for (const OpId dot : contraction_.dots)
      out_.line("f32 a", dot, "[", shape.slots, "][", layout_.rows / kQuads, "][2] = {};");
    out_.line("#pragma unroll 1");
    out_.open("for (uidx start = first_step; ", has_step(), "; ", next_step(), ")");
    weights.fetch(contraction_.weights);
    const auto words =
        std::ssize(contraction_.activations) * layout_.rows / kQuads * shape.run * shape.runs / 2;
    if (words <= kMostEarlyWords) activations.fetch(contraction_.activations);
    finish_issuing(kernel_, "start", {&weights, &activations});
    multiply(weights, activations);
    out_.close();
    write_results(results);
  }

 private:
  FragmentShape weight_shape() const {
    return {layout_.columns / kQuads, layout_.run, layout_.runs,
            kernel_.tiling.skeleton == Skeleton::Column ? layout_.lanes : 0};
  }

  Fragment weight_fragment() const {
    Span own_columns = columns_;
    own_columns.first = "own_columns";
    return {kernel_, "_w", own_columns, depth_, weight_shape(), true};
  }

  std::string has_step() const { return cat("start < ", kernel_.count(depth_.group.points())); }
  std::string next_step() const {
    return cat("start += ", kernel_.count(nest_.slices * layout_.depth_warps * layout_.step()));
  }

  void multiply(Fragment& weights, Fragment& activations) {
    std::map<std::vector<OpId>, std::string> filled;
    const auto factors = [&](Fragment& fragment, OpId dot, int side) {
      std::vector<OpId> terms = terms_of(nest_.body, dot);
      for (OpId& term : terms) term = nest_.body[term].args[side];
      const auto [place, is_new] = filled.try_emplace(terms, cat(side == 0 ? "x" : "w", dot));
      if (is_new) fragment.fill(place->second, terms, type_);
      return place->second;
    };
    for (const OpId dot : contraction_.dots) {
      const std::string right = factors(activations, dot, 0), left = factors(weights, dot, 1);
      out_.line("multiply_fragments<", cores_for(type_), ">(a", dot, ", ", left, ", ", right, ");");
    }
  }

  void write_results(TileResults& results) {
    const std::vector<OpId>& dots = contraction_.dots;
    for (size_t i = 0; i < dots.size(); ++i) {
      out_.line("share_sums<", layout_.lanes, ">(a", dots[i], ", parts[", i,
                "][depth_warp], own_columns - first_column);");
    }
    out_.line("__syncthreads();");
    results.write([&](Strip& strip) {
      for (size_t i = 0; i < dots.size(); ++i) {
        out_.line("const f32 total", i, " = total_of(parts[", i, "], row, column);");
        strip.define(dots[i], cat("total", i));
      }
    });
  }

  KernelText& kernel_;
  const LoopNest& nest_;
  SourceWriter& out_;
  const Contraction contraction_;
  const WarpLayout layout_;
  DType type_;
  AxisGroup batches_;
  Span rows_, columns_, depth_;
  int height_;
};

// A piece's weight may be a constant, as where it is padding.
bool is_like(const LoopNest& piece, const Contraction& whole) {
  const std::optional<Contraction> own = Contraction::of(piece);
  return own && own->dots.size() == whole.dots.size() && own->row_axes == whole.row_axes &&
         own->column_axes == whole.column_axes;
}

// Has each block run `write` for the piece that its columns are in.
void write_by_piece(KernelText& kernel, const std::vector<Piece>& pieces,
                    void (FewRowsWriter::*write)()) {
  for (const Piece& piece : pieces) {
    const std::string test = cat("if (first_column < ", piece.end, ")");
    if (pieces.size() > 1)
      kernel.out.open(piece.begin == 0 ? test : &piece == &pieces.back() ? "else" : "else " + test);
    kernel.write_part({piece.nest, kernel.tiling}, [&](KernelText& part) {
      (FewRowsWriter(part, Contraction::of(piece.nest).value()).*write)();
    });
    if (pieces.size() > 1) kernel.out.close();
  }
}

// A norm's gain is as far away as the weights. The first threads fetch it for all.
void prefetch_prologue(KernelText& kernel, const Prologue& prologue) {
  constexpr int kSectorsBytes = 64, kMostBytes = 64 << 10;
  for (const Op& op : prologue.nest.body) {
    if (op.kind != OpKind::Load || !op.inputs().empty() || op.ref >= prologue.first_buffer)
      continue;
    const auto [low, high] = interval_of(op.index[0]);
    const int bytes = byte_size(op.stored);
    if (low < 0 || high >= kMostBytes / bytes) continue;
    kernel.out.line("if (const u64 at = ", low, " + (u64(blockIdx.x) * ", kernel.block_threads(),
                    " + threadIdx.x) * ", kSectorsBytes / bytes, "; at <= ", high,
                    ") ptx_prefetch(&b", op.ref, "[at]);");
  }
}

// The block takes all the rows side by side, and keeps them in registers between sweeps.
void write_prologue(KernelText& kernel, const Prologue& prologue) {
  constexpr int64_t kMostLanes = 8;
  for (size_t i = 0; i < prologue.buffers.size(); ++i) {
    const auto& [dtype, elements] = prologue.buffers[i];
    kernel.out.line("alignas(16) __shared__ ", name_of(dtype), " b", prologue.first_buffer + i, "[",
                    elements, "];");
  }
  const LoopNest& nest = prologue.nest;
  const int threads = WarpLayout::of(kernel.tiling).row_threads(product(nest.outer()).constant());
  const int64_t length = product(nest.inner()).constant();
  const int64_t lanes =
      std::gcd(nest.extents.back().constant(),
               std::min(kMostLanes, power_of_two_at_most(ceil_quotient(length, threads))));
  const Tiling tiling{.skeleton = Skeleton::Row,
                      .persistent = true,
                      .lanes = static_cast<int>(lanes),
                      .unroll = static_cast<int>(ceil_quotient(length, lanes * threads)),
                      .outer_threads = kernel.block_threads() / threads,
                      .inner_threads = threads};
  kernel.out.open();
  kernel.write_part({nest, tiling}, [](KernelText& part) {
    part.block = "0";
    write_rows(part);
  });
  kernel.out.close();
  kernel.out.line("__syncthreads();");
}

}  // namespace

Expr write_few_rows(KernelText& kernel, const std::optional<Prologue>& prologue) {
  const std::optional<Contraction> contraction = Contraction::of(kernel.nest);
  if (!contraction) throw InternalError(cat("no matmul for tensor cores in\n", kernel.nest));
  std::vector<Piece> pieces =
      pieces_of_columns(kernel.nest, *contraction, WarpLayout::of(kernel.tiling).block_columns());
  if (!std::ranges::all_of(pieces,
                           [&](const Piece& piece) { return is_like(piece.nest, *contraction); }))
    pieces = {{0, 0, kernel.nest}};
  for (Piece& piece : pieces)
    piece.nest = with_word_arithmetic(piece.nest, kernel.assumptions.narrow_indices);

  const Expr blocks = FewRowsWriter(kernel, *contraction).place_block();
  write_by_piece(kernel, pieces, &FewRowsWriter::prefetch_weights);
  if (prologue) prefetch_prologue(kernel, *prologue);
  kernel.await_earlier_kernels(true);
  if (prologue) write_prologue(kernel, *prologue);
  write_by_piece(kernel, pieces, &FewRowsWriter::write_products);
  return blocks;
}

}  // namespace ferrite::cuda
