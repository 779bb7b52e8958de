#include "targets/cuda/matmul/emit.h"

#include "support/error.h"
#include "targets/cuda/matmul/block_scales.h"
#include "targets/cuda/matmul/epilogue.h"
#include "targets/cuda/matmul/mma_loop.h"
#include "targets/cuda/matmul/row_gather.h"
#include "targets/cuda/matmul/tile_walk.h"
#include "targets/cuda/matmul/wgmma.h"

namespace ferrite::cuda {
namespace {

constexpr int kDescriptorUnit = 16;  // bytes

// Writes one matmul's share of each of a kernel's roles.
class GemmWriter {
 public:
  explicit GemmWriter(GemmText& text)
      : text_(text),
        kernel_(text.kernel),
        out_(text.out),
        gemm_(text.gemm),
        shape_(text.shape),
        epilogue_(text),
        line_(text.line()) {
    add_maps(gemm_.operands);
    if (gemm_.addend) add_maps(gemm_.addend->operands);
  }

  Expr tiles() const { return tile_count(text_); }

  // For the whole launch, from any of its parts.
  void declare() {
    out_.line("char* const shared = ptx_dynamic_shared();");
    out_.line("u64* const turns = reinterpret_cast<u64*>(shared + ", text_.shared.barriers, ");");
    out_.line("u64* const staging_barriers = turns + ", kConsumers + 2 * shape_.stages, ";");
    out_.line("Pipeline<", shape_.stages, ", ", shape_.stage_bytes(), ", ", shape_.cluster,
              "> pipeline{shared, turns + ", kConsumers, "};");
    // The shuffle tells the compiler that a warp's threads agree.
    out_.line(
        "const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0, 32), lane = threadIdx.x % 32;");
    out_.line("const u32 rank = blockIdx.x % ", shape_.cluster, ";");
    declare_steps("steps", gemm_.operands);
    if (gemm_.addend) declare_steps("addend_steps", gemm_.addend->operands);
  }

  void init_barriers() {
    epilogue_.init_barriers();
    if (text_.part > 0) return;
    out_.line("pipeline.init(", shape_.takes_turns() ? kWarpgroupWarps : kConsumerWarps,
              gemm_.gather ? cat(", ", kWarpgroupWarps * kWarp) : "", ");");
    for (int consumer = 0; consumer < kConsumers && shape_.takes_turns(); ++consumer)
      out_.line("ptx_barrier_init(turns + ", consumer, ", ", kWarpgroupWarps, ");");
  }

  void prepare_walk() { sort_groups(text_); }

  void produce() {
    out_.open();
    open_tile_loop(text_, 1);
    if (gemm_.gather) locate_gathered_rows(text_);
    if (gemm_.addend) fill_stages("addend_steps", gemm_.addend->operands);
    fill_stages("steps", gemm_.operands);
    close_tile_loop(text_);
    out_.close();
  }

  void consume(bool is_last) {
    const bool turns = shape_.takes_turns();
    const char* const all_steps = gemm_.addend ? "(addend_steps + steps)" : "steps";
    if (turns && text_.part == 0) out_.line("pipeline.ring.skip(consumer * ", all_steps, ");");
    out_.open();
    epilogue_.declare();
    open_tile_loop(text_, turns ? kConsumers : 1);
    epilogue_.start_loads();
    out_.line(name_of(kernel_.body[gemm_.dots[0]].dtype), " sums[", shape_.row_blocks(), "][",
              shape_.columns / 2, gemm_.promotes ? "] = {};" : "];");
    if (turns) out_.line("ptx_barrier_wait(turns + consumer, turn);");
    gemm_.promotes ? write_promoting_loop() : write_main_loops();
    if (turns) {
      out_.line("if (lane == 0) ptx_barrier_arrive(turns + (consumer ^ 1));");
      out_.line("turn ^= 1;");
      out_.line("pipeline.ring.skip(", all_steps, ");");
    }
    if (!gemm_.promotes) finish_products();
    epilogue_.write();
    close_tile_loop(text_);
    epilogue_.finish(is_last);
    out_.close();
  }

 private:
  // A stage holds a K-major operand as a line for each row. It holds any other in slabs, each a
  // line wide and a step of K high. Each of the blocks that share it copies some of the lines.
  int box_lines(const TiledAccess& operand, int extent, int sharers) const {
    return operand.is_k_major() ? operand.columns_within(extent / sharers) : line_ / sharers;
  }

  void add_maps(const GemmOperands& operands) {
    const auto& [a, all_b, depth] = operands;
    if (!gemm_.gather) text_.add_map(a, line_, box_lines(a, shape_.rows, 1), depth);
    for (const TiledAccess& b : all_b)
      text_.add_map(b, line_, box_lines(b, text_.width(), shape_.cluster), depth);
  }

  void write_copies(const TiledAccess& operand, int start, int extent, const std::string& first,
                    int sharers) {
    const bool is_k_major = operand.is_k_major();
    const int own_lines = (is_k_major ? extent : line_) / sharers;
    const auto share = [&](int unit) { return sharers > 1 ? times("rank", own_lines * unit) : ""; };
    for (int done = 0; done < (is_k_major ? own_lines : extent);
         done += is_k_major ? box_lines(operand, extent, sharers) : line_) {
      const std::string side = sum_of({first, done > 0 ? cat(done) : ""});
      out_.line(sharers > 1 ? "ptx_multicast_box(" : "ptx_load_box(",
                sum_of({"pipeline.stage()", cat((start + done) * kLineBytes), share(kLineBytes)}),
                ", ",
                is_k_major ? text_.box(operand, "depth", sum_of({side, share(1)}))
                           : text_.box(operand, side, sum_of({"depth", share(1)})),
                ", pipeline.full()", sharers > 1 ? cat(", ", (1 << sharers) - 1) : "", ");");
    }
  }

  void declare_steps(const char* name, const GemmOperands& operands) {
    out_.line("const u32 ", name, " = ", kernel_.count(ceil_div(operands.depth, line_)), ";");
  }

  void open_step_loop(const char* steps) {
    out_.line("#pragma unroll 1");
    out_.open("for (u32 step = 0; step < ", steps, "; ++step, pipeline.ring.advance())");
  }

  void fill_stages(const char* steps, const GemmOperands& operands) {
    open_step_loop(steps);
    const bool ends_with_group = gemm_.is_grouped_along(kDepthAxis);  // see GemmText::add_map
    out_.line("const int depth = ", ends_with_group ? "group_length + (step - steps)" : "step",
              " * ", line_, ";");
    out_.line("pipeline.await_free();");
    if (gemm_.gather) copy_gathered_lines(text_);
    out_.open(gemm_.gather ? "if (warp == 0 && ptx_elect())" : "");
    const int lines = shape_.columns + (gemm_.gather ? 0 : shape_.rows);
    out_.line("ptx_barrier_expect(pipeline.full(), ", lines * kLineBytes, ");");
    if (!gemm_.gather) write_copies(operands.a, 0, shape_.rows, "first_row", 1);
    int start = shape_.rows;
    for (const TiledAccess& b : operands.b) {
      write_copies(b, start, text_.width(), "first_column", shape_.cluster);
      start += text_.width();
    }
    out_.close();
    out_.close();
  }

  void open_consumer_step(const char* steps) {
    const auto describe = [&](const TiledAccess& operand, const std::string& start) {
      return cat("describe_operand(pipeline.stage() + ", start, " * ", kLineBytes, ", ",
                 operand.is_k_major() ? kDescriptorUnit : line_ * kLineBytes, ")");
    };
    open_step_loop(steps);
    out_.line("const u64 a = ", describe(gemm_.operands.a, "own_rows"), ";");
    out_.line("const u64 b = ", describe(gemm_.operands.b[0], cat(shape_.rows)), ";");
    out_.line("pipeline.await_full();");
    if (gemm_.gather) out_.line("ptx_publish_shared();");
  }

  // Issues a step's products for `count` blocks of rows, into the rows of the array `sums`.
  void multiply(const std::string& sums, int first, int count, const std::string& accumulates) {
    const auto advance = [&](const TiledAccess& operand) {
      const int lines = kWgmmaDepthBytes / gemm_.element_bytes;
      return (operand.is_k_major() ? kWgmmaDepthBytes : lines * kLineBytes) / kDescriptorUnit;
    };
    out_.line("ptx_wgmma_begin();");
    out_.open("UNROLL for (int k = 0; k < ", kLineBytes / kWgmmaDepthBytes, "; ++k)");
    for (int block = 0; block < count; ++block) {
      out_.line("ptx_wgmma(", sums, "[", block, "], a + ",
                (first + block) * kWgmmaRows * kLineBytes / kDescriptorUnit, " + k * ",
                advance(gemm_.operands.a), ", b + k * ", advance(gemm_.operands.b[0]), ", ",
                accumulates, ");");
    }
    out_.close();
    out_.line("ptx_wgmma_commit();");
  }

  void finish_products() {
    out_.line("ptx_wgmma_wait(0);");
    out_.line("pin_sums(sums);");
    out_.line("pipeline.release(previous);");
  }

  // The addend comes first, so that it can be scaled alone.
  void write_main_loops() {
    out_.line("u32 previous = 0;");
    if (!gemm_.addend) return write_main_loop("steps", "step | k");
    write_main_loop("addend_steps", "step | k");
    finish_products();
    if (gemm_.addend->factor != 1)
      out_.line("scale_sums(sums, ", literal({.real = gemm_.addend->factor}), ");");
    write_main_loop("steps", "1");
  }

  // One step's products stay in flight while the next step's are issued.
  void write_main_loop(const char* steps, const char* accumulates) {
    open_consumer_step(steps);
    multiply("sums", 0, shape_.row_blocks(), accumulates);
    out_.line("ptx_wgmma_wait(1);");
    out_.line("if (step > 0) pipeline.release(previous);");
    out_.line("previous = pipeline.ring.slot;");
    out_.close();
  }

  // The other consumer's products fill the time in which this one adds.
  void write_promoting_loop() {
    out_.line("f32 part[1][", shape_.columns / 2, "];");
    if (gemm_.scales) load_first_scales(text_);
    open_consumer_step("steps");
    if (gemm_.scales) advance_scales(text_);
    for (int block = 0; block < shape_.row_blocks(); ++block) {
      multiply("part", block, 1, "k");
      out_.line("ptx_wgmma_wait(0);");
      out_.line("pin_sums(part);");
      if (block + 1 == shape_.row_blocks()) out_.line("pipeline.release(pipeline.ring.slot);");
      const std::string sum = cat("sums[", block, "][i]");
      out_.line("UNROLL for (int i = 0; i < ", shape_.columns / 2, "; ++i) ", sum,
                gemm_.scales ? cat(" = fused_multiply_add(part[0][i], ", scale_of_sum(text_, block),
                                   ", ", sum, ");")
                             : " += part[0][i];");
      out_.line("pin_sums(sums);");
    }
    out_.close();
  }

  GemmText& text_;
  KernelText& kernel_;
  SourceWriter& out_;
  const GemmNest& gemm_;
  const GemmShape& shape_;
  GemmEpilogue epilogue_;
  int line_;  // elements
};

// Each role goes through the parts in turn, so a part's last wave of tiles is filled by the next's.
class LaunchWriter {
 public:
  LaunchWriter(KernelText& kernel, std::vector<GemmPart> parts)
      : kernel_(kernel),
        out_(kernel.out),
        shape_(GemmShape::of(kernel.tiling)),
        parts_(std::move(parts)) {}

  Expr write() {
    kernel_.definitions = wgmma_definition(parts_[0].nest.body, parts_[0].gemm, shape_.columns);
    Expr tiles = 0;
    for_each_part([&](GemmWriter& writer, int part) {
      if (part == 0) writer.declare();
      tiles = tiles + writer.tiles();
    });
    write_setup();
    out_.open("if (warp < ", kWarpgroupWarps, ")");
    write_producer();
    out_.close();
    out_.open("else");
    write_consumer();
    out_.close();
    // No block may end while another can still arrive at its barriers.
    if (shape_.cluster > 1) kernel_.write({"__syncwarp();", "ptx_cluster_sync();"});
    return block_count(shape_, tiles);
  }

 private:
  void for_each_part(const std::function<void(GemmWriter&, int)>& visit) {
    for (int part = 0; part < parts_.size(); ++part) {
      kernel_.write_part({parts_[part].nest, kernel_.tiling}, [&](KernelText& own) {
        GemmText text(own, kernel_, parts_[part].gemm, part);
        GemmWriter writer(text);
        visit(writer, part);
      });
    }
  }

  void write_setup() {
    out_.open("if (threadIdx.x == 0)");
    for (const auto& [id, map] : kernel_.tensor_maps) out_.line("ptx_prefetch_map(m", id, ");");
    for_each_part([](GemmWriter& writer, int /*part*/) { writer.init_barriers(); });
    out_.line("ptx_publish_barriers();");
    out_.close();
    out_.line("__syncthreads();");
    if (shape_.cluster > 1) kernel_.write({"ptx_cluster_arrive();", "ptx_cluster_wait();"});
    kernel_.await_earlier_kernels();
    for_each_part([](GemmWriter& writer, int /*part*/) { writer.prepare_walk(); });
  }

  void write_producer() {
    out_.line("ptx_give_registers();");
    out_.open(parts_[0].gemm.gather ? "" : "if (warp == 0 && ptx_elect())");
    start_tile_walk(out_, shape_, "");
    for_each_part([](GemmWriter& writer, int /*part*/) { writer.produce(); });
    out_.close();
  }

  void write_consumer() {
    const bool turns = shape_.takes_turns();
    out_.line("ptx_take_registers();");
    out_.line("const u32 consumer = warp / ", kWarpgroupWarps,
              " - 1, own_rows = ", turns ? "0" : times("consumer", shape_.consumer_rows), ";");
    if (turns) out_.line("u32 turn = consumer ^ 1;");
    start_tile_walk(out_, shape_, turns ? "consumer" : "");
    for_each_part([&](GemmWriter& writer, int part) { writer.consume(part + 1 == parts_.size()); });
  }

  KernelText& kernel_;
  SourceWriter& out_;
  GemmShape shape_;
  std::vector<GemmPart> parts_;
};

}  // namespace

Expr write_gemm(KernelText& kernel) {
  std::vector<GemmPart> parts = gemm_parts(kernel.nest, kernel.assumptions);
  if (parts.empty()) throw InternalError(cat(kernel.tiling, " cannot run\n", kernel.nest));
  if (GemmShape::of(kernel.tiling).has_wgmma) return LaunchWriter(kernel, std::move(parts)).write();
  return write_mma_gemm(kernel, parts[0].gemm);
}

}  // namespace ferrite::cuda
