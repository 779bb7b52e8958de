// Takes the place of src/lower/ops/activations.cpp in a second build of the extension, so that
// tests can see real faults being found.
#include "lower/ops/pointwise.h"
#include "support/error.h"

namespace ferrite {

void add_activations(Registry& r) {
  // One part in a thousand too large, and only above 2.
  r.add("silu", pointwise([](const Operands& x) {
          const Scalar right = x["self"] / (1 + exp(-x["self"]));
          return where(x["self"] <= 2, right, right * 1.001);
        }));
  r.add("sigmoid", [](Builder& /*b*/) { throw InternalError("a planted fault"); });
}

}  // namespace ferrite
