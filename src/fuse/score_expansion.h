#pragma once

#include <map>
#include <set>

#include "fuse/attention_builder.h"
#include "support/options.h"

// What finding attention and finding its gradients share.
namespace ferrite {

inline constexpr double kFewestKeys = 16;

// Null unless the step is a matmul with nothing added.
const Matmul* plain_matmul_of(const Step& step);

// Who writes and reads each buffer of a lowered program.
struct DataFlow {
  DataFlow(const Program& program, const Graph& graph);

  // A matmul's operand with three dimensions.
  Tensor batch(ValueId id) const;
  const LoopNest* map_of(BufferId buffer) const;
  // Whether the operation reads a map whose definition gives the same values at that position.
  bool may_paste(const Op& read, int position) const;
  const Matmul* matmul_of(BufferId buffer) const;
  // The read or load of which a map is a copy, or a cast between floats.
  const Op* source_of(BufferId buffer) const;
  // Whether a matmul's operands are of this type, or were until they were widened.
  bool has_factors_of(const Matmul& matmul, DType type) const;

  const Program& program;
  std::vector<int> maps, writers;  // by buffer: a position, or -1
  std::vector<std::vector<int>> readers;
  std::vector<bool> is_returned;
  std::vector<int> epochs;                         // by position: the mutations so far
  std::map<BufferId, const Node*> softmaxes;       // by result
  std::multimap<ValueId, const Node*> statistics;  // by operand
};

// Computes scores in the attention nest that will stand at `position`, from Contracts.
class ScoreExpander {
 public:
  // `follows_product` holds the products and all that is made from them. A product has `scores`
  // elements.
  ScoreExpander(const DataFlow& flow, const Options& options, int position,
                AttentionBuilder& builder, const std::set<BufferId>& follows_product,
                const Expr& scores);

  // Puts a map's definition in the place of a read, where storing the map would hold scores, or as
  // many values as there are scores. kNoOp if that cannot be done.
  OpId expanded(OpId access);

  const std::set<OpId>& contracts() const { return contracts_; }
  const std::vector<int>& origins() const { return origins_; }  // of the maps that were copied

 private:
  bool is_constant(BufferId map) const;
  bool is_better_stored(BufferId map) const;
  OpId rounded(OpId value, const Op& read);
  OpId product_at(const Matmul& matmul, const Op& read);

  const DataFlow& flow_;
  const Options& options_;
  int position_;
  AttentionBuilder& builder_;
  const std::set<BufferId>& follows_product_;
  double scores_;
  std::map<OpId, OpId> expansions_;
  std::set<OpId> contracts_;
  std::vector<int> origins_;
};

}  // namespace ferrite
