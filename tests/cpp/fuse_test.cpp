#include "fuse/fuse.h"

#include <gtest/gtest.h>

#include "fuse/inline.h"
#include "ir/layout.h"
#include "lower/lower.h"
#include "passes/rewrite.h"
#include "plan/plan.h"
#include "support/text.h"
#include "targets/cuda/cuda_target.h"

namespace ferrite {
namespace {

using Named = std::vector<std::pair<std::string, Argument>>;

Argument of(ValueId id) { return {Argument::Reference{id}}; }

Argument dims(std::initializer_list<int64_t> values) {
  Argument::List list;
  for (const int64_t value : values) list.push_back({Expr(value)});
  return {list};
}

// Writes a graph as the front end would.
class Pipeline : public ::testing::Test {
 protected:
  ValueId input(const Shape& sizes, const Shape& strides = {}, DType dtype = DType::F32) {
    graph.inputs.push_back({value(sizes, strides, dtype)});
    return graph.inputs.back().value;
  }

  ValueId op(const std::string& name, const Named& arguments, const Shape& sizes,
             DType dtype = DType::F32) {
    Node node{.op = cat("aten.", name), .results = {value(sizes, {}, dtype)}};
    for (const auto& [key, argument] : arguments) {
      node.names.push_back(key);
      node.arguments.push_back(argument);
    }
    graph.nodes.push_back(node);
    return node.results[0];
  }

  ValueId view(ValueId base, const Shape& sizes, const Shape& strides = {}) {
    const ValueId id = op("as_view.default", {{"self", of(base)}}, sizes);
    graph.nodes.back().kind = NodeKind::View;
    graph.values[id] = {type(sizes, strides, DType::F32), base};
    return id;
  }

  ValueId add(ValueId a, ValueId b, const Shape& sizes) {
    return op("add.Tensor", {{"self", of(a)}, {"other", of(b)}}, sizes);
  }

  ValueId sum(ValueId x, int64_t dim, const Shape& sizes) {
    return op("sum.dim_IntList", {{"self", of(x)}, {"dim", dims({dim})}}, sizes);
  }

  ValueId softmax(ValueId x, const Shape& sizes) {
    return op("_softmax.default", {{"self", of(x)}, {"dim", {Expr(-1)}}}, sizes);
  }

  ValueId matmul(ValueId a, ValueId b, const Shape& sizes) {
    return op("mm.default", {{"self", of(a)}, {"mat2", of(b)}}, sizes);
  }

  Program fused(std::initializer_list<ValueId> outputs) {
    for (const ValueId id : outputs) graph.outputs.push_back(of(id));
    rewrites = Rewrites(options);
    rewrite(graph, {options}, rewrites);
    Program program = lower(graph, options, {Device{}}).program;
    const MemoryBudget budget = budget_of(program, graph.inputs);
    inline_maps(program, budget);
    declined_fusions = fuse(program, budget);
    fuse_horizontally(program, budget);
    return program;
  }

  int fresh_allocations(const Program& program) {
    const Plan plan = make_plan(program, {}, budget_of(program, graph.inputs), rewrites);
    int count = 0;
    for (const Instruction& instruction : plan.executable.instructions)
      count += static_cast<int>(
          std::ranges::count(instruction.allocations, kNoBuffer, &Allocation::donor));
    return count;
  }

  Graph graph;
  Options options;
  Rewrites rewrites;
  std::vector<DeclinedFusion> declined_fusions;

 private:
  static TensorType type(const Shape& sizes, const Shape& strides, DType dtype) {
    return {dtype, {}, sizes, strides.empty() ? contiguous_strides(sizes) : strides};
  }

  ValueId value(const Shape& sizes, const Shape& strides, DType dtype) {
    graph.values.push_back({type(sizes, strides, dtype)});
    return static_cast<ValueId>(graph.values.size()) - 1;
  }
};

int divisions_in(const LoopNest& nest) {
  int count = 0;
  for (const Op& op : nest.body) {
    for (const Expr& expr : op.index) count += expr.mentions().divisions;
  }
  return count;
}

// The threads that a GPU is asked to start for the nest.
int64_t threads_launched(const LoopNest& nest) {
  const auto target = make_offline_cuda_target("");
  const Workload workload{{}, product(nest.inner()).constant(), {}, Search::None};
  const KernelSource source =
      target->emit({nest, target->tilings(nest, workload).front()}, {}, "k");
  return source.tasks.constant() * source.threads;
}

TEST_F(Pipeline, RowsSeenTwoWaysAreLaunchedOnce) {
  const Shape split{260, 8, 2, 24};
  const ValueId scores = add(input(split, {24, 12480, 6240, 1}), input({260, 1, 2, 24}), split);
  const ValueId weights = softmax(view(scores, {260, 16, 24}), {260, 16, 24});
  const ValueId scaled = add(weights, input({260, 16, 24}, {24, 6240, 1}), {260, 16, 24});

  const Program program = fused({scaled});

  ASSERT_EQ(program.steps.size(), 1) << cat(program);
  const LoopNest& nest = program.steps[0].nest();
  EXPECT_EQ(product(nest.outer()), 4160);
  EXPECT_EQ(product(nest.inner()), 24);
  EXPECT_EQ(divisions_in(nest), 0) << cat(nest);
  EXPECT_LE(threads_launched(nest), 4160 * 32);
}

TEST_F(Pipeline, AnyChainOfFactorsIsDerived) {
  const Expr batch = Expr::symbol(graph.symbol_count++, 2);
  const Shape fine{batch, 2, 3, 5, 7};
  const ValueId x = op("exp.default", {{"self", of(input(fine, {210, 1, 2, 6, 30}))}}, fine);
  const ValueId y =
      add(view(x, {batch, 6, 35}), input({batch, 6, 35}, {210, 1, 6}), {batch, 6, 35});

  const Program program = fused({x, y});

  ASSERT_EQ(program.steps.size(), 1) << cat(program);
  EXPECT_EQ(product(program.steps[0].nest().extents), batch * 210);
  EXPECT_EQ(divisions_in(program.steps[0].nest()), 0) << cat(program);
}

TEST_F(Pipeline, AReducedAxisReadFlatAndSplitIsSweptOnce) {
  const ValueId copy = op("clone.default", {{"self", of(input({5, 6, 8}, {48, 1, 6}))}}, {5, 6, 8});
  const ValueId total = sum(add(input({5, 48}), view(copy, {5, 48}), {5, 48}), 1, {5});

  const Program program = fused({total});

  ASSERT_EQ(program.steps.size(), 1);
  EXPECT_EQ(product(program.steps[0].nest().outer()), 5);
  EXPECT_EQ(product(program.steps[0].nest().inner()), 48);
  EXPECT_EQ(divisions_in(program.steps[0].nest()), 0);
}

TEST_F(Pipeline, RowAndColumnSumsShareASweep) {
  const ValueId x = input({300, 64});
  const Program program = fused({sum(x, 1, {300}), sum(x, 0, {64})});

  ASSERT_EQ(program.steps.size(), 1);
  EXPECT_TRUE(program.steps[0].nest().body.has(OpKind::ColumnSum));
}

TEST_F(Pipeline, ADeclinedFusionHasAReason) {
  const ValueId x = input({300, 64});
  const ValueId centred = add(x, sum(x, 0, {64}), {300, 64});
  const Program program = fused({sum(centred, 1, {300})});

  EXPECT_EQ(program.steps.size(), 2);
  ASSERT_EQ(declined_fusions.size(), 1);
  EXPECT_EQ(declined_fusions[0].reason, "the rows would need a finished column sum");
}

TEST_F(Pipeline, AMergeNeverEnclosesACall) {
  const ValueId first = softmax(input({8, 8}), {8, 8});
  const Program program = fused({add(first, matmul(first, first, {8, 8}), {8, 8})});

  ASSERT_EQ(program.steps.size(), 3);
  EXPECT_TRUE(std::holds_alternative<Typed<Matmul>>(program.steps[1].work));
}

TEST_F(Pipeline, SmallIndependentMapsShareALaunch) {
  const auto negated = [&](int size) {
    return op("neg.default", {{"self", of(input({size}))}}, {size});
  };
  const Program program = fused({negated(768), negated(30), negated(768), negated(1 << 20)});

  EXPECT_EQ(program.steps.size(), 2);
}

TEST_F(Pipeline, AFinishedBufferIsReused) {
  ValueId x = input({8, 8});
  const ValueId weight = input({8, 8});
  for (int layer = 0; layer < 3; ++layer) x = softmax(matmul(x, weight, {8, 8}), {8, 8});

  EXPECT_EQ(fresh_allocations(fused({x})), 2);
}

TEST_F(Pipeline, ABufferIsHeldForALaterStepOnlyBelowThePeak) {
  const auto times = [&](ValueId x, int64_t k, int64_t n) {
    return matmul(x, input({k, n}), {8, n});
  };
  // The first product's memory can serve the fourth, but would then be held beside the third.
  const auto widened = [&](int64_t last) {
    graph = {};
    const ValueId x = times(times(times(times(input({8, 8}), 8, 8), 8, 16), 16, 32), 32, 8);
    return fresh_allocations(fused({times(x, 8, last)}));
  };
  EXPECT_EQ(widened(4), 5);
  EXPECT_EQ(widened(64), 4);
}

TEST_F(Pipeline, OnlyALosslessCastIsUndone) {
  const auto cast = [&](ValueId x, DType dtype) {
    return op("_to_copy.default", {{"self", of(x)}}, {9}, dtype);
  };
  const ValueId lossless = cast(cast(input({9}), DType::F64), DType::F32);
  const ValueId lossy = cast(cast(input({9}), DType::BF16), DType::F32);

  const Program program = fused({add(lossless, lossy, {9})});

  EXPECT_EQ(rewrites.counts(), (Rewrites::Counts{{"cast_round_trip", 1}}));
  EXPECT_TRUE(program.steps[0].nest().body.has(OpKind::Round));
}

TEST_F(Pipeline, ADisabledRewriteIsNotApplied) {
  options.disabled = {"redundant_copy"};
  const ValueId copy = op("clone.default", {{"self", of(input({9}))}}, {9});
  fused({add(copy, copy, {9})});

  EXPECT_TRUE(rewrites.counts().empty());
}

}  // namespace
}  // namespace ferrite
