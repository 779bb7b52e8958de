#pragma once

#include <map>
#include <set>

#include "targets/cpu/scope.h"

namespace ferrite::cpu {

// Writes a nest's operations at whatever point its loops have reached. An *effect* is a write, or
// a Reduce taking an element.
class BodyWriter {
 public:
  explicit BodyWriter(Scope& scope) : scope_(scope), packed_(scope.packed()) {}

  // Declares the state of each Reduce and Scan of a sweep. With `copies`, an array of them, whose
  // current element is number `slot` and must first be reset.
  void declare_states(const std::vector<OpId>& sweep, int64_t copies = 0);
  void reset_states();
  // Calls a method on the state of each Reduce of a sweep.
  void tell_reducers(const std::vector<OpId>& sweep, std::string_view method);

  // Makes a Store go past the caches. Its state lasts to the end of the current block.
  void stream(OpId store);

  // Makes an access use the contiguous elements at `address` instead of its own.
  void redirect(OpId access, std::string address) { redirected_[access] = std::move(address); }

  // Computes all that the effects need and that varies with `axes` only.
  void hoist(const std::vector<OpId>& effects, uint64_t axes);
  void compute(OpId id);
  void perform(const std::vector<OpId>& effects);

  // Sets the destination of a ColumnSum to zero.
  void clear_column_sum(OpId store);

 private:
  void define_all(const std::vector<bool>& wanted, uint64_t axes);
  void define(OpId id);
  std::string value_of(OpId id);
  std::string arithmetic(OpId id);
  std::string position(OpId id);
  std::string inside(OpId id);
  std::string random(OpId id);
  std::string reduced(OpId reduce, int part);
  std::string scanned(OpId id);
  std::string load(OpId id);
  std::string look_up(OpId id, const Expr& entry);
  std::string store(OpId id);
  std::string update(OpId id, OpId term);
  std::string take(OpId reduce);
  void take_products(const std::vector<OpId>& dots);
  std::string reduced_lanes() const;

  std::string operand(OpId of, OpId id) const;
  std::string live_lanes(OpId id);
  std::string lanes_where(OpId mask);
  std::optional<Expr> lane_stride(OpId id) const;
  // The lane stride where a few whole packs cover an access, else 0.
  int64_t small_stride(OpId id) const;
  // Where the lanes of an access lie, if they are neighbours.
  std::optional<std::string> address(OpId id);
  bool lanes_share_a_row() const { return packed_.axis() >= packed_.nest().outer_rank; }

  Scope& scope_;
  const PackedNest& packed_;
  std::map<OpId, std::string> states_, redirected_;
  std::vector<OpId> latest_states_;
  std::set<OpId> streamed_;
};

// The type that generated code gives a buffer's elements.
std::string_view element_type(DType stored);

}  // namespace ferrite::cpu
