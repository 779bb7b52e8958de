#include "python/python_framework.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/words.h"
#include "support/error.h"
#include "support/huge_pages.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

bool holds_gil() {
#ifdef Py_LIMITED_API
  // The limited API lacks PyGILState_Check. From Python 3.12, only the holder has a thread state.
  return PyThreadState_GetDict() != nullptr;
#else
  return PyGILState_Check() != 0;
#endif
}

// The lock is nearly always held already, and asking is quicker than taking it again.
class Gil {
 public:
  Gil() {
    if (!holds_gil()) acquired_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_acquire> acquired_;
};

nb::object name_of(const Device& device) { return nb::str(cat(device).c_str()); }

nb::handle handle_of(const Object& object) {
  return object ? static_cast<PyObject*>(object.get()) : Py_None;
}

nb::object tuple_of(Framework::Sizes numbers) {
  nb::tuple_builder tuple(numbers.size());
  for (const int64_t number : numbers) tuple.put(number);
  return tuple.commit();
}

void flatten(nb::handle result, std::vector<Object>& leaves) {
  if (!PyTuple_Check(result.ptr()) && !PyList_Check(result.ptr())) {
    leaves.push_back(PythonFramework::hold(result));
    return;
  }
  for (const nb::handle item : result) flatten(item, leaves);
}

class PythonRecording final : public Recording {
 public:
  explicit PythonRecording(nb::object recording) : recording_(std::move(recording)) {}

  bool is_ready() const override { return nb::cast<bool>(recording_.attr("is_ready")()); }
  bool is_gone() const override { return nb::cast<bool>(recording_.attr("is_gone")()); }
  std::vector<Object> replay() override {
    std::vector<Object> kept;
    flatten(recording_.attr("replay")(), kept);
    return kept;
  }

 private:
  nb::object recording_;
};

}  // namespace

// One device's memory, and the process's log.
class PythonFramework::DeviceHost final : public Host {
 public:
  DeviceHost(PythonFramework& framework, Device device)
      : framework_(framework),
        device_(std::move(device)),
        allocator_(framework.runtime_.attr("allocator")(name_of(device_))),
        takes_keyword_(!PyCFunction_Check(allocator_.ptr())) {}

  const Device& device() const { return device_; }

  nb::object empty(DType dtype, Sizes sizes, Sizes strides) const {
    const nb::handle type = framework_.dtypes_[static_cast<size_t>(dtype)];
    return takes_keyword_ ? allocator_(tuple_of(sizes), tuple_of(strides), nb::arg("dtype") = type)
                          : allocator_(tuple_of(sizes), tuple_of(strides), type);
  }

  std::shared_ptr<void> allocate(int64_t bytes) override {
    const Object tensor =
        framework_.empty(device_, DType::U8, std::array{bytes}, std::array{int64_t{1}});
    return {tensor, framework_.inspect(tensor).data};
  }

  void unblocked(const std::function<void()>& work) override {
    std::optional<nb::gil_scoped_release> released;
    if (holds_gil()) released.emplace();
    work();
  }

  void log(Level level, const std::string& message) override {
    const Gil gil;
    framework_.runtime_.attr("log")(level == Level::Warning,
                                    nb::bytes(message.data(), message.size()));
  }

  void progress(int done, int total) override {
    const Gil gil;
    framework_.runtime_.attr("progress")(done, total);
  }

 private:
  PythonFramework& framework_;
  Device device_;
  nb::object allocator_;
  bool takes_keyword_;  // the dtype, as torch.empty_strided does
};

PythonFramework::PythonFramework(const nb::object& runtime, nb::list constants)
    : runtime_(runtime),
      reinterpret_(runtime.attr("reinterpret")),
      device_(runtime.attr("device")),
      strided_(runtime.attr("STRIDED")),
      constants_(std::move(constants)),
      dtypes_(runtime.attr("DTYPES")),
      memory_formats_(runtime.attr("MEMORY_FORMATS")),
      flags_(runtime.attr("FLAGS")),
      exchange_(nb::object(runtime.attr("EXCHANGE_TABLE")).ptr()) {
  FERRITE_ASSERT(flags_.size() == kFlagCount);
  const nb::tuple addresses(runtime.attr("THREAD_POOL"));
  thread_pool_ = {
      std::bit_cast<decltype(ThreadPool::parallel_for)>(nb::cast<uintptr_t>(addresses[0])),
      std::bit_cast<decltype(ThreadPool::thread_count)>(nb::cast<uintptr_t>(addresses[1]))};
}

PythonFramework::~PythonFramework() = default;

std::shared_ptr<PythonFramework> PythonFramework::another() const {
  return std::make_shared<PythonFramework>(runtime_, constants_);
}

Object PythonFramework::hold(nb::handle object) {
  if (object.is_none()) return nullptr;
  return {object.inc_ref().ptr(), [](PyObject* held) {
            const Gil gil;
            Py_DECREF(held);
          }};
}

nb::object PythonFramework::to_python(const Operand& operand) const {
  const auto convert = [&]<typename T>(const T& content) -> nb::object {
    if constexpr (std::same_as<T, std::monostate>) {
      return nb::none();
    } else if constexpr (std::same_as<T, Object>) {
      return nb::borrow(handle_of(content));
    } else if constexpr (std::same_as<T, std::string>) {
      return nb::str(content.data(), content.size());
    } else if constexpr (std::same_as<T, Device>) {
      return device_(name_of(content));
    } else if constexpr (std::same_as<T, DType>) {
      return dtypes_[static_cast<size_t>(content)];
    } else if constexpr (std::same_as<T, MemoryFormat>) {
      return memory_formats_[static_cast<size_t>(content)];
    } else if constexpr (std::same_as<T, StridedLayout>) {
      return strided_;
    } else if constexpr (std::same_as<T, Argument::Constant>) {
      return constants_[content.handle];
    } else if constexpr (std::same_as<T, Operand::List>) {
      nb::list_builder list(content.size());
      for (const Operand& item : content) list.put(to_python(item));
      return list.commit();
    } else {
      return nb::cast(content);
    }
  };
  return std::visit(convert, operand.content);
}

Strided PythonFramework::inspect(const Object& tensor) {
  const Gil gil;
  return exchange_.inspect(handle_of(tensor).ptr());
}

int64_t PythonFramework::read(const Object& object, const Binding& binding) {
  const Gil gil;
  const nb::handle held = handle_of(object);
  switch (binding.source) {
    case Binding::Source::Integer: return nb::cast<int64_t>(nb::int_(held));
    case Binding::Source::FloatBits: return std::bit_cast<int64_t>(nb::cast<double>(held));
    case Binding::Source::Size: return nb::cast<int64_t>(held.attr("size")(binding.dimension));
    default: return nb::cast<int64_t>(held.attr("stride")(binding.dimension));
  }
}

Object PythonFramework::empty(const Device& device, DType dtype, Sizes sizes, Sizes strides) {
  const Gil gil;
  const nb::object tensor = host_of(device).empty(dtype, sizes, strides);
  if (device.is_host() && std::ranges::count(sizes, 0) == 0) {
    int64_t last = 0;
    for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
    prefer_huge_pages(exchange_.inspect(tensor.ptr()).data, (last + 1) * byte_size(dtype));
  }
  return hold(tensor);
}

Object PythonFramework::view(const Object& base, Sizes sizes, Sizes strides, int64_t offset) {
  const Gil gil;
  return hold(reinterpret_(handle_of(base), tuple_of(sizes), tuple_of(strides), offset));
}

Object PythonFramework::tracked_view(const Object& base, Sizes sizes, Sizes strides,
                                     int64_t offset) {
  const Gil gil;
  const nb::handle tensor = handle_of(base);
  if (offset == 0) return hold(tensor.attr("as_strided")(tuple_of(sizes), tuple_of(strides)));
  const auto start = nb::cast<int64_t>(tensor.attr("storage_offset")());
  return hold(tensor.attr("as_strided")(tuple_of(sizes), tuple_of(strides), start + offset));
}

std::vector<Object> PythonFramework::call(const Operator& op, std::span<const Operand> operands) {
  const Gil gil;
  const Callee& callee = callee_of(op);
  std::vector<nb::object> objects;
  objects.reserve(operands.size());
  Words<PyObject*> pointers(operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    pointers.span()[i] = objects.emplace_back(to_python(operands[i])).ptr();
  const nb::object result =
      nb::steal(PyObject_Vectorcall(callee.function.ptr(), pointers.span().data(),
                                    operands.size() - op.keywords.size(), callee.keywords.ptr()));
  if (!result.is_valid()) {
    // Ctrl-C must not pass for a candidate's failure.
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0)
      throw Interrupted{std::make_exception_ptr(nb::python_error())};
    throw nb::python_error();
  }
  std::vector<Object> leaves;
  flatten(result, leaves);
  return leaves;
}

bool PythonFramework::flag(Flag flag) {
  const Gil gil;
  return nb::cast<bool>(flags_[static_cast<size_t>(flag)]());
}

bool PythonFramework::allows_attention(std::string_view kernel, std::span<const Operand> problem) {
  const Gil gil;
  const nb::object operands = to_python(Operand::List(problem.begin(), problem.end()));
  return nb::cast<bool>(
      runtime_.attr("allows_attention")(nb::str(kernel.data(), kernel.size()), *operands));
}

void* PythonFramework::stream(const Device& device) {
  const Gil gil;
  if (device.is_host() || device.type == "cuda") return exchange_.current_stream(device);
  return std::bit_cast<void*>(nb::cast<uintptr_t>(runtime_.attr("current_stream")(device.index)));
}

Host& PythonFramework::host(const Device& device) {
  const Gil gil;
  return host_of(device);
}

std::unique_ptr<Recording> PythonFramework::record(const RecordingRequest& request) {
  const auto list_of = [&](const std::vector<Object>& objects) {
    return to_python(Operand::List(objects.begin(), objects.end()));
  };
  const nb::object launch = nb::cpp_function([&] { return list_of(request.launch()); });
  nb::object made =
      runtime_.attr("record")(name_of(request.device), launch, list_of(request.watched),
                              request.draws, request.calls_libraries, request.keeps_memory);
  if (made.is_none()) return nullptr;
  return std::make_unique<PythonRecording>(std::move(made));
}

void PythonFramework::reclaim(const Device& device) { runtime_.attr("reclaim")(name_of(device)); }

PythonFramework::DeviceHost& PythonFramework::host_of(const Device& device) {
  for (DeviceHost& known : hosts_) {
    if (known.device() == device) return known;
  }
  DeviceHost made(*this, device);  // runs Python, during which another thread may add one
  return hosts_.emplace_back(std::move(made));
}

const PythonFramework::Callee& PythonFramework::callee_of(const Operator& op) {
  if (const auto known = callees_.find(&op); known != callees_.end()) return known->second;
  Callee callee{op.callee >= 0 ? nb::object(constants_[op.callee])
                               : runtime_.attr("operator_named")(op.name.c_str()),
                {}};
  if (!op.keywords.empty()) {
    nb::list names;
    // Python's own functions look for a keyword by its address first.
    for (const std::string& name : op.keywords)
      names.append(nb::steal(PyUnicode_InternFromString(name.c_str())));
    callee.keywords = nb::tuple(names);
  }
  return callees_.try_emplace(&op, std::move(callee)).first->second;
}

}  // namespace ferrite
