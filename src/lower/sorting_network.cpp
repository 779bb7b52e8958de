#include "lower/sorting_network.h"

#include <optional>

namespace ferrite {
namespace {

using Wire = std::optional<Keyed>;

// Equal keys change places on the way up, and stay on the way down.
void compare_exchange(Wire& low, Wire& high, bool rises) {
  if (!low || !high) {
    if (high.has_value() == rises) std::swap(low, high);
    return;
  }
  const Scalar is_less = low->key < high->key;
  const auto pick = [&](const Keyed& a, const Keyed& b) {
    return Keyed{where(is_less, a.key, b.key), where(is_less, a.payload, b.payload)};
  };
  const Keyed lesser = pick(*low, *high), greater = pick(*high, *low);
  low = rises ? lesser : greater;
  high = rises ? greater : lesser;
}

}  // namespace

std::vector<Keyed> bitonic_sort(const std::vector<Keyed>& entries, size_t width) {
  std::vector<Wire> wires(entries.begin(), entries.end());
  wires.resize(width);
  for (size_t run = 2; run <= width; run *= 2) {
    for (size_t distance = run / 2; distance > 0; distance /= 2) {
      for (size_t low = 0; low < width; ++low) {
        if ((low & distance) == 0)
          compare_exchange(wires[low], wires[low + distance], (low & run) == 0);
      }
    }
  }
  std::vector<Keyed> sorted;
  for (const Wire& wire : wires) {
    if (wire) sorted.push_back(*wire);
  }
  return sorted;
}

}  // namespace ferrite
