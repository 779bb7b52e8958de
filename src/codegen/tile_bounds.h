#pragma once

#include <map>

#include "ir/body.h"

namespace ferrite {

// Interval arithmetic over a tile. It adds operations to the body that bound an integer or a
// condition, and that depend on the tile's numbers alone.
class TileBounds {
 public:
  // Integers wrap, and where `wraps` holds their bounds mean nothing.
  struct Bounds {
    OpId low, high, wraps;
  };

  // What bounds a value that runs along only one of a tile's axes, such as a token's document.
  enum class Lines : uint8_t {
    ByArithmetic,  // so nothing bounds one that is loaded
    ByReduction,   // a Reduce of it, for a nest that walks the tile's sides
  };

  // `varying` has the axes that each operation varies with, and `sides` the extent of each axis
  // that runs within a tile.
  TileBounds(Body& body, std::vector<uint64_t> varying, std::map<int, int> sides,
             Lines lines = Lines::ByArithmetic);

  Bounds of_condition(OpId id);
  Bounds negated(const Bounds& x);
  Bounds conjunction(const Bounds& x, const Bounds& y);

  // Whether nothing could be told of some condition, such as one that loads for each point.
  bool has_guessed() const { return has_guessed_; }

 private:
  OpId inverse(OpId a) { return body_.apply(OpKind::Not, a); }
  OpId either(OpId a, OpId b);

  std::optional<Bounds> of(OpId id);
  std::optional<Bounds> find(const Op& op);
  std::optional<Bounds> of_line(OpId id);
  std::optional<Bounds> of_index(Op op);
  std::optional<Bounds> of_logic(const Op& op);

  Bounds checked(OpId low, OpId high, OpId wrapped);
  Bounds between(OpKind kind, std::array<OpId, 2> low, std::array<OpId, 2> high, const Bounds& x,
                 const Bounds& y);
  Bounds opposite(const Bounds& x);
  Bounds magnitude(const Bounds& x);
  Bounds compared(OpKind kind, const Bounds& x, const Bounds& y);
  Bounds equal(const Bounds& x, const Bounds& y);

  Body& body_;
  std::vector<uint64_t> varying_;
  std::map<int, int> sides_;
  Lines lines_;
  uint64_t within_tile_ = 0;
  OpId no_, yes_;
  std::map<OpId, std::optional<Bounds>> known_;
  bool has_guessed_ = false;
};

}  // namespace ferrite
