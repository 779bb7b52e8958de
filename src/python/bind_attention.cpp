// What the attention finder reports.
#include <nanobind/stl/list.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "passes/attention/attention.h"
#include "python/bindings.h"

namespace ferrite {

void bind_attention(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  using namespace attention;
  const auto dtype_code = [](const auto& self) { return static_cast<int>(self.dtype); };
  nb::enum_<ViewStep::Kind>(module, "View")
      .value("RESHAPE", ViewStep::Kind::Reshape)
      .value("PERMUTE", ViewStep::Kind::Permute)
      .value("EXPAND", ViewStep::Kind::Expand);
  nb::class_<ViewStep>(module, "ViewStep")
      .def_ro("kind", &ViewStep::kind)
      .def_ro("arguments", &ViewStep::arguments);
  nb::class_<Operand>(module, "Operand")
      .def_ro("value", &Operand::value)
      .def_prop_ro("dtype", [=](const Operand& self) { return dtype_code(self); })
      .def_ro("steps", &Operand::steps);
  nb::enum_<Adjustment::Kind>(module, "Adjust")
      .value("MULTIPLY", Adjustment::Kind::Multiply)
      .value("DIVIDE", Adjustment::Kind::Divide)
      .value("ADD", Adjustment::Kind::Add)
      .value("ADD_UNLESS", Adjustment::Kind::AddUnless)
      .value("FILL_WHERE", Adjustment::Kind::FillWhere)
      .value("FILL_UNLESS", Adjustment::Kind::FillUnless);
  const nb::class_<Future> future(module, "Future");
  nb::class_<Adjustment>(module, "Adjustment")
      .def_ro("kind", &Adjustment::kind)
      .def_ro("operand", &Adjustment::operand)
      .def_ro("number", &Adjustment::number)
      .def_prop_ro("dtype", [=](const Adjustment& self) { return dtype_code(self); });
  nb::class_<Attention>(module, "Attention")
      .def_ro("query", &Attention::query)
      .def_ro("key", &Attention::key)
      .def_ro("value", &Attention::value)
      .def_ro("result", &Attention::result)
      .def_ro("sizes", &Attention::sizes)
      .def_ro("adjustments", &Attention::adjustments)
      .def_ro("has_default_scale", &Attention::has_default_scale)
      .def_ro("has_wide_scores", &Attention::has_wide_scores)
      .def_ro("zeroes_empty_rows", &Attention::zeroes_empty_rows)
      .def_ro("has_strided_mask", &Attention::has_strided_mask)
      .def_ro("query_scale", &Attention::query_scale)
      .def_ro("key_scale", &Attention::key_scale)
      .def_ro("masks_dropped", &Attention::masks_dropped)
      .def_ro("sink", &Attention::sink)
      .def_ro("dropout", &Attention::dropout)
      .def_ro("after_dropout", &Attention::after_dropout)
      .def_ro("is_direct", &Attention::is_direct);
  nb::class_<Lifetime>(module, "Lifetime").def(nb::init<int, int>(), "start"_a, "until"_a);
  nb::class_<Findings>(module, "Findings")
      .def_ro("found", &Findings::found)
      .def_ro("declined", &Findings::declined);
  module.def("find_attention", &find_attention, "graph"_a, "names"_a,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace ferrite
