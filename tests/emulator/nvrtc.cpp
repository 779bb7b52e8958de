// NVRTC's interface over the host's compiler. The "cubin" is a shared library, after its length.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace {

constexpr int kCompilationFailed = 6;

struct Program {
  std::string text, log{}, cubin{};
};

std::string contents_of(const std::filesystem::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

// Drops the definitions of the ptx_ functions, since device.h has its own.
std::string without_ptx(const std::string& text) {
  std::istringstream lines(text);
  std::string kept;
  bool dropping = false;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("__device__") && line.find(" ptx_") < line.find('(')) {
      dropping = !line.ends_with('}');
    } else if (dropping) {
      dropping = line != "}";
    } else {
      kept += line;
    }
    kept += '\n';
  }
  return kept;
}

std::string first_argument(const std::string& text, const std::string& call,
                           const char* otherwise) {
  const size_t found = text.find(call + "(");
  return found == std::string::npos
             ? otherwise
             : std::to_string(std::stoi(text.substr(found + call.size() + 1, 8)));
}

// Adds what hopper_device.h needs to know of a kernel, if that uses it.
std::string with_hopper(const std::string& kernel, const std::string& text) {
  if (text.find("ptx_dynamic_shared") == std::string::npos) return kernel;
  const size_t start = std::min(text.find("wgmma.mma_async"), text.size());
  return "#include \"" EMULATOR_FOLDER "/hopper_device.h\"\n" + kernel +
         "const char emulator::kWgmmaText[] = \"" +
         text.substr(start, text.find('"', start) - start) +
         "\";\nconst unsigned emulator::kClusterSize = " +
         first_argument(text, "__cluster_dims__", "1") + ";\n";
}

// The first word after __global__ that is called and does not begin with an underscore.
std::string kernel_name(const std::string& text) {
  for (size_t end = text.find("__global__"); (end = text.find('(', end)) != std::string::npos;
       ++end) {
    const size_t begin = text.rfind(' ', end) + 1;
    if (text[begin] != '_') return text.substr(begin, end - begin);
  }
  return "";
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;
  return 0;
}

const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_COMPILATION"; }

int nvrtcCreateProgram(Program** program, const char* text, const char*, int, const char* const*,
                       const char* const*) {
  *program = new Program{text};
  return 0;
}

int nvrtcDestroyProgram(Program** program) {
  delete *program;
  return 0;
}

int nvrtcCompileProgram(Program* program, int, const char* const*) {
  std::string folder = std::filesystem::temp_directory_path() / "cuda-emulator-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return kCompilationFailed;
  const std::string& text = program->text;
  std::ofstream(folder + "/kernel.cpp")
      << with_hopper(without_ptx(text), text) << "EMULATOR_EXPORT(" << kernel_name(text) << ", "
      << first_argument(text, "__launch_bounds__", "1024") << ", "
      << first_argument(text, "__cluster_dims__", "1") << ")\n";
  const std::string command =
      "cd '" + folder +
      "' && '" HOST_COMPILER
      "' -std=c++17 -O0 -w -pipe -fPIC -shared -nostdlib -Wl,-Bsymbolic -fno-exceptions "
      "-fno-gnu-unique -ffp-contract=off -fwrapv -fsanitize=alignment -include '" EMULATOR_FOLDER
      "/device.h' kernel.cpp -o kernel.so -lm 2> log";
  const bool built = std::system(command.c_str()) == 0;
  program->log = contents_of(folder + "/log");
  const std::string library = contents_of(folder + "/kernel.so");
  const uint64_t length = library.size();
  program->cubin = std::string(reinterpret_cast<const char*>(&length), sizeof length) + library;
  std::filesystem::remove_all(folder);
  return built ? 0 : kCompilationFailed;
}

int nvrtcGetProgramLogSize(Program* program, size_t* size) {
  *size = program->log.size() + 1;
  return 0;
}

int nvrtcGetProgramLog(Program* program, char* log) {
  log[program->log.copy(log, program->log.size())] = '\0';
  return 0;
}

int nvrtcGetCUBINSize(Program* program, size_t* size) {
  *size = program->cubin.size();
  return 0;
}

int nvrtcGetCUBIN(Program* program, char* cubin) {
  program->cubin.copy(cubin, program->cubin.size());
  return 0;
}
}
