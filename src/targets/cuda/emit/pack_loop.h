#pragma once

#include "targets/cuda/emit/strip.h"

namespace ferrite::cuda {

// The text of a Pack of `stored`, from an array of the values as they are computed.
std::string packed(DType stored, const std::string& values);

// One loop over the packs of a strip. For each pack it does what all lanes share, then loops over
// the lanes, then makes the wide stores and adds to the accumulators.
class PackLoop {
 public:
  explicit PackLoop(Strip& strip);

  static bool accumulates(const Op& op) {
    return op.kind == OpKind::Reduce || op.kind == OpKind::ColumnSum;
  }

  // As Strip::run, once the enclosing strip has what is needed from it.
  void write(const std::vector<OpId>& roots, const std::string& writer);

  // Fetches a load as one wide access for each lane, each running across the packs.
  void load_across(OpId id);

  void prefetch(const std::vector<OpId>& loads);

 private:
  void evaluate(OpId id, bool keeps);
  void load(OpId id, bool keeps);
  void load_straddling(OpId id, const Packing::Straddling& cut, bool keeps);
  std::string aligned_pack(OpId id, const Packing::AlignedPack& pack, bool keeps);
  void store(OpId id);
  void store_interleaved(OpId id, const Packing::Interleaving& interleaving);
  // Takes shared memory for `store_run`, if the threads' runs follow each other and there is room.
  bool reserve_staging(const Expr& start, int period, int packs);
  void store_across(OpId id);
  // The two operands of a product of halves that this loop computes, which needs no rounding.
  std::optional<std::string> exact_factors(OpId id) const;
  Lines components(const Op& op) const;  // of the state that an element enters a reducer as
  void accumulate(OpId id);
  void scan(OpId id);
  void keep(OpId id, std::string_view type, const std::string& value);
  void bind(OpId id, const std::string& value);

  std::string value(OpId id) const;
  std::string computation(OpId id);
  std::string index(const Expr& expr, bool by_lane);
  std::string address(OpId id, bool by_lane);
  // "if (...) " for the operation's mask and a further condition.
  std::string guard(OpId id, const std::string& condition = "") const;
  std::string name(char prefix, OpId id) const;
  Lines& lines_for(OpId id) { return packing_.varies(id) ? each_lane_ : before_lanes_; }
  void flush();

  Strip& strip_;
  KernelText& kernel_;
  const Body& body_;
  const Points& points_;
  const Packing& packing_;
  std::string writer_;
  std::map<OpId, std::string> values_;  // of those evaluated in this loop
  struct SharedPack {
    int buffer;
    bool is_kept;
    Packing::AlignedPack pack;
    std::string text;
  };
  std::vector<SharedPack> shared_packs_;
  std::map<std::string, std::string> interleaved_;  // by the text of a pack's access: its variable
  int staged_bytes_ = 0;
  Lines before_loop_, before_lanes_, each_lane_, after_lanes_, after_loop_;
};

}  // namespace ferrite::cuda
