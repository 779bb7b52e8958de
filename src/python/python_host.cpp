#include "python/python_host.h"

#include <bit>

#include "support/huge_pages.h"
#include "support/text.h"

namespace ferrite {

nb::object to_python(const Device& device) {
  return nb::str((device.index < 0 ? device.type : cat(device.type, ":", device.index)).c_str());
}

PythonHost::PythonHost(const nb::object& runtime, const TensorExchange& exchange, Device device)
    : runtime_(runtime),
      empty_strided_(runtime.attr("allocator")(to_python(device))),
      dtypes_(runtime.attr("DTYPES")),
      exchange_(exchange),
      device_(std::move(device)) {}

nb::object PythonHost::empty(nb::handle sizes, nb::handle strides, DType dtype) const {
  nb::object tensor = empty_strided_(sizes, strides, dtypes_[static_cast<size_t>(dtype)]);
  if (device_.is_host()) {
    const Strided made = exchange_.inspect(tensor.ptr());
    int64_t last = 0;
    for (size_t dim = 0; dim < made.sizes.size(); ++dim) {
      if (made.sizes[dim] == 0) return tensor;
      last += (made.sizes[dim] - 1) * made.strides[dim];
    }
    prefer_huge_pages(made.data, (last + 1) * byte_size(dtype));
  }
  return tensor;
}

void* PythonHost::stream() const {
  if (device_.is_host() || device_.type == "cuda") return exchange_.current_stream(device_);
  return std::bit_cast<void*>(nb::cast<uintptr_t>(runtime_.attr("current_stream")(device_.index)));
}

std::shared_ptr<void> PythonHost::allocate(int64_t bytes) {
  const nb::gil_scoped_acquire gil;
  nb::object tensor = empty(nb::make_tuple(bytes), nb::make_tuple(1), DType::U8);
  void* const data = exchange_.inspect(tensor.ptr()).data;
  return {data, [owner = tensor.release()](void* /*data*/) {
            const nb::gil_scoped_acquire gil;
            owner.dec_ref();
          }};
}

void PythonHost::unblocked(const std::function<void()>& work) {
  std::optional<nb::gil_scoped_release> released;
  if (PyGILState_Check() != 0) released.emplace();
  work();
}

void PythonHost::log(Level level, const std::string& message) {
  const nb::gil_scoped_acquire gil;
  runtime_.attr("log")(level == Level::Warning, nb::bytes(message.data(), message.size()));
}

void PythonHost::progress(int done, int total) {
  const nb::gil_scoped_acquire gil;
  runtime_.attr("progress")(done, total);
}

}  // namespace ferrite
