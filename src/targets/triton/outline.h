#pragma once

#include "targets/triton/mapping.h"

namespace ferrite::triton {

struct Statement {
  enum class Kind : uint8_t {
    Open,  // the loop over axis `id`
    Close,
    Compute,  // operation `id`
    // The state of a Reduce or ColumnSum that spans a loop; a Scan's carry has only a Start.
    Start,
    Accumulate,
    Finish,
  };
  Kind kind;
  int id;
};

// What one program does, in order. The text and the memory that it takes both follow from this.
struct Outline {
  Outline(const LoopNest& nest, const Mapping& mapping, const Description& description);

  // The axes that an operation reduces or scans.
  uint64_t across(OpId id) const;
  // Whether a reduction's state has the whole tile's shape, and is reduced only at its Finish.
  bool accumulates_tiles(OpId id) const;

  const LoopNest& nest;
  const Mapping& mapping;
  const Description& description;
  std::vector<Placement> placements;
  std::vector<uint64_t> varying;  // the axes that each operation is computed along
  std::vector<Statement> statements;
};

bool is_reduction(const Op& op);

// Whether the nest both loads and writes the buffer that an operation accesses.
bool is_updated_in_place(const Body& body, const Op& access);

}  // namespace ferrite::triton
