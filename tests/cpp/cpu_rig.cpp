#include "cpu_rig.h"

#include <cstdlib>
#include <iterator>
#include <sstream>
#include <thread>

namespace ferrite::testing {

std::vector<std::string> test_compiler() {
  const char* named = std::getenv("CXX");
  std::istringstream words(named != nullptr ? named : "c++");
  return {std::istream_iterator<std::string>(words), {}};
}

cpu::Isa test_isa() {
  const char* named = std::getenv("FERRITE_TEST_ISA");
  for (const cpu::Isa& isa : cpu::supported_isas()) {
    if (named == nullptr || isa.name == named) return isa;
  }
  throw std::runtime_error(cat("this processor has no ", named));
}

ThreadPool test_pool() {
  const auto parallel_for = [](int64_t begin, int64_t end, int64_t /*grain*/, ThreadPool::Task task,
                               void* context) {
    std::vector<std::jthread> threads;
    for (int64_t at = begin; at < end; ++at) threads.emplace_back(task, at, at + 1, context);
    return 0;
  };
  const auto thread_count = [](uint32_t* count) {
    *count = 3;
    return 0;
  };
  return {parallel_for, thread_count};
}

void run_nest(const Target& target, const LoopNest& nest, std::vector<void*> buffers,
              bool report_faults) {
  const auto tiler = [&](const LoopNest& part) { return target.tilings(part, {}).front(); };
  const Schedule schedule =
      make_schedule(nest, tiler(nest), static_cast<int>(buffers.size()), tiler);
  std::vector<std::vector<int64_t>> workspaces;
  for (const Workspace& workspace : schedule.workspaces) {
    buffers.push_back(workspaces.emplace_back(workspace.elements.constant()).data());
  }
  for (const Phase& phase : schedule.phases) {
    const KernelSource source = target.emit(phase, {}, "kernel");
    std::vector<int64_t> arguments;
    for (const int buffer : source.buffers) {
      arguments.push_back(reinterpret_cast<int64_t>(buffers[buffer]));
    }
    target.load(source, target.build(source.text))
        ->launch({arguments, source.tasks.constant(), nullptr, report_faults});
  }
}

}  // namespace ferrite::testing
