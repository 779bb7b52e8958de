#pragma once

#include <list>

#include "python/probe.h"

namespace ferrite {

// A compiled graph that runs on Python's objects. What does not change between runs is made once.
class PythonProgram {
 public:
  // `objects` are what the graph's handles stand for.
  PythonProgram(Compiled compiled, nb::list objects, const nb::object& runtime);

  const Compiled& compiled() const { return compiled_; }

  // Takes the arguments out of the list, so that each is freed after its last use.
  nb::object run(nb::list& arguments, Probe* probe = nullptr);

  void build_ahead();

 private:
  class PythonFrame;

  // Null where they depend on symbols.
  struct Layout {
    nb::object sizes, strides;
  };

  struct PreparedCall {
    nb::object callee;
    nb::object keywords;                // null if there are none
    std::vector<nb::object> constants;  // by argument; null where it varies
  };

  const Program& program() const { return compiled_.executor->plan().program; }
  PreparedCall prepared(const Node& node) const;
  nb::object constant(const Argument& argument) const;
  PythonHost& host(const Device& device);

  Compiled compiled_;
  nb::list objects_;
  nb::object runtime_, reinterpret_;
  TensorExchange exchange_;
  std::list<PythonHost> hosts_;
  std::vector<PreparedCall> calls_;  // by step
  std::vector<Layout> buffer_layouts_, value_layouts_;
  std::vector<bool> is_whole_;  // by value
};

}  // namespace ferrite
