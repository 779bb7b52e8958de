#pragma once

#include <map>

#include "targets/cuda/emit/kernel_text.h"
#include "targets/cuda/emit/packing.h"

namespace ferrite::cuda {

// The points that one thread handles at a time: a few packs, numbered u, of a few lanes, numbered
// l.
struct Points {
  Packing packing;
  int packs = 1;
  std::string suffix{};   // sets the variables of these points apart from others in scope
  Lines coordinates{};    // define the axes at lane 0 of pack u
  std::string present{};  // false if there are no points at all; empty for always
  std::string live{};     // false if pack u lies past the end; empty for never
  // An operation that varies with none of these axes is done once, by the enclosing strip.
  uint64_t own_axes = ~uint64_t{0};
  // The packs taken as lanes, if they are neighbours along another axis and all live.
  std::optional<Packing> across{};
  // Loads that every row repeats are left to the cache, and issued where they are used.
  bool reloads_shared = false;
  bool has_margin = false;   // the row goes on for all but one lane of a pack beyond the last one
  bool interleaves = false;  // see Packing::interleaving
  // Where a warp's threads take consecutive packs of the whole nest: true if all are live.
  std::string is_whole_warp{};
  bool is_streamed = false;  // no other thread will want what its wide loads fetch
};

// Writes the code that evaluates operations at one thread's Points. Loads are kept in registers, as
// they are in memory, for as long as the strip is in scope; other values are computed afresh in
// each loop that needs them, unless asked to be kept.
class Strip {
 public:
  Strip(KernelText& kernel, Points points) : kernel_(kernel), points_(std::move(points)) {}

  const Points& points() const { return points_; }
  int wide_loads() const { return static_cast<int>(packs_loaded_.size()); }  // so far

  const Lines& staged_loads() const { return staged_loads_; }  // their variables

  // From here on, `outer` supplies the operations that are not this strip's own, and there are no
  // points where it has none.
  void enclose_in(Strip& outer);
  // Has the enclosing strip compute now what `roots` will need from it.
  void borrow(const std::vector<OpId>& roots);

  // Issues the loads that `roots` need, for all packs before any is waited for. A load whose
  // address needs another comes in a later round, and so does all that follows a scan or an atomic.
  void fetch(const std::vector<OpId>& roots);
  void fetch_if(const std::string& condition, const std::vector<OpId>& roots);

  // Has the second-level cache fetch these loads, which must need no other operation.
  void prefetch_if(const std::string& condition, const std::vector<OpId>& loads) const;

  // From here on there are no points unless the mask holds in some pack.
  void skip_unless(OpId mask);

  // Performs the writes among `roots` where `writer` holds, adds to the accumulator a<id> of each
  // Reduce and ColumnSum, and keeps the values of the rest.
  void run(const std::vector<OpId>& roots, const std::string& writer = "");

  // Has the compiler forget what it has derived from the loads so far, to save registers.
  // Doing so firmly costs an instruction a word.
  void conceal_loads(bool firmly);

  // Declares that `text`, which may use u and l, is the operation's value.
  void define(OpId id, std::string text) { kept_[id] = std::move(text); }

  // The text of a value that has been kept, which may use u and l.
  std::string value(OpId id) const;
  // Likewise of a load, in its stored type.
  const std::string& raw_value(OpId load) const { return raw_.at(load); }

  // "[u]" and "[l]", or the array bounds that go with them, where there is more than one.
  std::string subscripts(bool by_lane) const;
  std::string bounds(bool by_lane) const;

  // What evaluating `roots` takes, down to values that are at hand.
  std::vector<bool> work_for(const std::vector<OpId>& roots) const;

 private:
  friend class PackLoop;

  bool owns(OpId id) const;
  bool is_staged(OpId id) const;

  KernelText& kernel_;
  Points points_;
  Strip* outer_ = nullptr;
  std::map<OpId, std::string> kept_, raw_;
  Lines staged_loads_, packs_loaded_;
};

}  // namespace ferrite::cuda
