#include "python/bindings.h"
#include "support/error.h"

NB_MODULE(_core, module) {
  module.doc() = "Ferrite's compiler and executor. Private: use torch.compile(backend='ferrite').";
  // PyTorch's caches hold compiled graphs until the process ends.
  nanobind::set_leak_warnings(false);
  nanobind::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const ferrite::IndexError& fault) {
      PyErr_SetString(PyExc_IndexError, fault.what());
    }
  });
  const nanobind::exception<ferrite::InternalError> internal(module, "InternalError",
                                                             PyExc_RuntimeError);
  const nanobind::exception<ferrite::BuildError> build(module, "BuildError", PyExc_RuntimeError);
  ferrite::bind_graph(module);
  ferrite::bind_reading(module);
  ferrite::bind_targets(module);
  ferrite::bind_triton(module);
  ferrite::bind_program(module);
  ferrite::bind_attention(module);
  ferrite::bind_runtime(module);
}
