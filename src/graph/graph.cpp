#include "graph/graph.h"

#include <array>
#include <bit>
#include <charconv>

#include "support/text.h"

namespace ferrite {
namespace {

struct ArgumentPrinter {
  std::string operator()(std::monostate /*none*/) const { return "None"; }
  std::string operator()(bool flag) const { return flag ? "True" : "False"; }
  std::string operator()(const Expr& size) const { return cat(size); }
  std::string operator()(double real) const {
    std::array<char, 32> digits{};
    const auto end = std::to_chars(digits.data(), digits.data() + digits.size(), real).ptr;
    return cat("float(", std::string(digits.data(), end), ")");
  }
  std::string operator()(const Argument::FloatBits& real) const {
    return cat("float_bits(", real.bits, ")");
  }
  std::string operator()(const std::string& text) const { return cat("'", text, "'"); }
  std::string operator()(const Device& device) const {
    return device.index < 0 ? device.type : cat(device.type, ":", device.index);
  }
  std::string operator()(Argument::Reference value) const { return cat("v", value.id); }
  std::string operator()(Argument::Object object) const { return cat("object", object.handle); }
  std::string operator()(const Argument::List& list) const { return cat("[", join(list), "]"); }
};

}  // namespace

bool Argument::operator==(const Argument& other) const {
  // Bits, so that -0.0 differs from 0.0.
  if (as<double>() != nullptr && other.as<double>() != nullptr) {
    return std::bit_cast<uint64_t>(*as<double>()) == std::bit_cast<uint64_t>(*other.as<double>());
  }
  return content == other.content;
}

const Argument& Node::operator[](std::string_view name) const {
  static const Argument kNone;
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == name) return arguments[i];
  }
  return kNone;
}

std::string_view Node::short_name() const {
  const std::string_view rest = std::string_view(op).substr(op.find('.') + 1);
  return rest.substr(0, rest.find('.'));
}

ValueId Graph::root_of(ValueId id) const {
  while (values[id].aliased != kNoValue) id = values[id].aliased;
  return id;
}

std::vector<bool> Graph::mutated_roots() const {
  std::vector<bool> mutated(values.size());
  for (const Node& node : nodes) {
    for (const ValueId id : node.mutated) mutated[root_of(id)] = true;
  }
  return mutated;
}

std::vector<ValueId> references_in(const std::vector<Argument>& arguments) {
  std::vector<ValueId> ids;
  for_each_leaf(arguments, [&](const Argument& leaf) {
    if (const auto* value = leaf.as<Argument::Reference>()) ids.push_back(value->id);
  });
  return ids;
}

void append(std::string& out, const TensorType& type) {
  out += cat(name_of(type.dtype), "[", join(type.sizes), "] by [", join(type.strides), "]");
  if (type.offset != 0) out += cat(" at ", type.offset);
  out += cat(" on ", ArgumentPrinter{}(type.device));
}

void append(std::string& out, const Argument& argument) {
  out += std::visit(ArgumentPrinter{}, argument.content);
}

void append(std::string& out, const Node& node) {
  std::vector<std::string> results;
  results.reserve(node.results.size());
  for (const ValueId id : node.results) results.push_back(id == kNoValue ? "_" : cat("v", id));
  out += cat(join(results), " = ", node.op, "(", join(node.arguments), ")");
}

void append(std::string& out, const Graph& graph) {
  const auto describe = [&](ValueId id) {
    const std::optional<TensorType>& type = graph.values[id].type;
    return cat("v", id, ": ", type ? cat(*type) : "opaque");
  };
  for (const ValueId id : graph.inputs) out += cat("input ", describe(id), "\n");
  for (const Node& node : graph.nodes) {
    out += cat(node, "\n");
    for (const ValueId id : node.results) {
      if (id != kNoValue) out += cat("  ", describe(id), "\n");
    }
  }
  out += cat("return ", join(graph.outputs), "\n");
}

}  // namespace ferrite
