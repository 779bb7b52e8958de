#include "targets/cpu/compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "support/error.h"
#include "targets/cpu/scratch_folder.h"

namespace ferrite::cpu {
namespace {

constexpr std::array kFlags{
    "-std=c++20", "-O2", "-w", "-Wno-psabi",
    // Every operation rounds as written and integers wrap. Nothing reads errno or the flags.
    "-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-trapping-math",
    // The source is vectorised already, and needs no run-time support.
    "-fno-tree-vectorize", "-fno-exceptions", "-fno-stack-protector",
    // Naming the standard libraries takes longer than compiling. The few functions that a kernel
    // calls are in libc and libm, which the process has loaded.
    "-shared", "-fPIC", "-nostdlib", "-pipe"};

struct Outcome {
  bool succeeded = false;
  std::string messages;
};

Outcome run(std::vector<std::string> words, const ScratchFolder& folder) {
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  const std::string log = folder.path("messages");
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    throw UserError(cat("cannot run the C++ compiler `", words[0], "`: ", std::strerror(error),
                        ". Install g++ or clang++, or name a compiler in the CXX variable"));
  }

  // A process that ignores SIGCHLD still waits, but learns no status: 0 stands then.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  std::string messages = folder.read("messages");
  if (WIFSIGNALED(status)) messages += cat("killed by signal ", WTERMSIG(status));
  return {status == 0, std::move(messages)};
}

}  // namespace

Compiler::Compiler(std::vector<std::string> command, const Isa& isa)
    : command_(std::move(command)), flags_(kFlags.begin(), kFlags.end()) {
  if (command_.empty()) throw UserError("no C++ compiler is named: set the CXX variable");
  flags_.insert(flags_.end(), isa.flags.begin(), isa.flags.end());
}

std::string Compiler::identity() const {
  const std::lock_guard lock(mutex_);
  if (version_.empty()) {
    std::vector<std::string> words = command_;
    words.emplace_back("--version");
    const Outcome outcome = run(words, ScratchFolder());
    if (!outcome.succeeded) {
      throw UserError(cat("`", join(words, " "), "` failed; check that the CXX variable names a ",
                          "C++ compiler:\n", outcome.messages));
    }
    version_ = outcome.messages.substr(0, outcome.messages.find('\n'));
  }
  return cat(version_, "; ", join(command_, " "), " ", join(flags_, " "));
}

std::string Compiler::build(const std::string& source) const {
  const ScratchFolder folder;
  std::vector<std::string> words = command_;
  words.insert(words.end(), flags_.begin(), flags_.end());
  words.insert(words.end(), {folder.write("kernel.cpp", source), "-o", folder.path("kernel.so")});
  const Outcome outcome = run(words, folder);
  std::string binary = folder.read("kernel.so");
  if (!outcome.succeeded || binary.empty()) {
    throw BuildError(
        cat("`", join(command_, " "), "` failed to build a kernel:\n", outcome.messages));
  }
  return binary;
}

}  // namespace ferrite::cpu
