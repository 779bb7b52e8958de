#pragma once

#include "run/target.h"
#include "targets/cpu/isa.h"

namespace ferrite {

// The host's thread pool, in the shape of PyTorch's stable C functions. Both return 0 on success.
// Kernels run on the calling thread if these are null.
struct ThreadPool {
  using Task = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Task, void* context) = nullptr;
  int32_t (*thread_count)(uint32_t* count) = nullptr;
};

// `compiler` is the command that runs a C++ compiler, one word an element. It is first run when a
// kernel needs it.
std::shared_ptr<Target> make_cpu_target(std::vector<std::string> compiler, ThreadPool pool,
                                        const cpu::Isa& isa = cpu::supported_isas().front());

}  // namespace ferrite
