#pragma once

#include "targets/cpu/cpu_target.h"

namespace ferrite::cpu {

int thread_count(const ThreadPool& pool);

std::unique_ptr<Executable> load_executable(const KernelSource& source, const std::string& binary,
                                            const ThreadPool& pool);

}  // namespace ferrite::cpu
