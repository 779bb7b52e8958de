cmake_minimum_required(VERSION 3.25)
project(ferrite VERSION 0.1.0 LANGUAGES CXX)

option(FERRITE_PYTHON "Build the Python extension" ON)
option(FERRITE_TESTS "Build the C++ tests and the CUDA emulator" OFF)
option(FERRITE_SANITIZE "Check addresses and undefined behaviour" OFF)
option(FERRITE_ODR "Add the target odr, which checks the one-definition rule under GCC" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(FERRITE_SANITIZE)
  # The checks on every use of a pointer would double the build time.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
                      -fno-sanitize=null,alignment,vptr,pointer-overflow)
  add_link_options(-fsanitize=address,undefined)
elseif(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O1)  # quick to build, and quick enough to run
endif()

# Only at link time can GCC see two units define one type differently. Fat objects serve that check
# at almost no cost, and the ordinary links ignore what they add.
if(FERRITE_ODR)
  add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-flto;-ffat-lto-objects>")
  add_link_options($<$<CXX_COMPILER_ID:GNU>:-fno-lto>)
endif()

# GCC builds units this large 6% sooner if it seldom collects its garbage, in about 1 GiB.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=1048576>)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
find_package(Threads REQUIRED)

# Most of a file's build time goes on the same headers and templates as its neighbours', so the
# folders on each line below are one translation unit, as is any other folder. Its files therefore
# cannot give one private name two meanings.
set(units
  "src/(support|sym|runtime)$"
  "src/(runtime/attention|runtime/package|torch|targets/.*/driver)$"
  "src/(ir|passes.*)$"
  "src/lower.*$"
  "src(|/export|/fuse|/plan)$"
  "src/(codegen|autotune)$"
  "src/targets/.*$")

function(build_in_units target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH group)
    cmake_path(RELATIVE_PATH group BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    foreach(unit IN LISTS units)
      if(group MATCHES "^${unit}")
        string(REGEX REPLACE "[^a-z]+" "_" group "${unit}")
        break()
      endif()
    endforeach()
    string(MAKE_C_IDENTIFIER "${group}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(add_ferrite_library target)
  add_library(${target} STATIC ${ARGN})
  build_in_units(${target})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-sign-compare -fvisibility=hidden)
endfunction()

# What runs an executable. It includes and links nothing of the compiler's.
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS src/support/*.cpp src/sym/*.cpp
     src/runtime/*.cpp src/torch/*.cpp src/targets/cpu/driver/*.cpp src/targets/cuda/driver/*.cpp)
add_ferrite_library(ferrite_runtime ${runtime_sources})
target_include_directories(ferrite_runtime PUBLIC src)
target_link_libraries(ferrite_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/(python|capi)/[^/]*$")
list(REMOVE_ITEM core_sources ${runtime_sources})
add_ferrite_library(ferrite_core ${core_sources})
target_include_directories(ferrite_core PUBLIC ${CMAKE_BINARY_DIR}/generated)
target_compile_definitions(ferrite_core PRIVATE FERRITE_VERSION="${PROJECT_VERSION}")
target_link_libraries(ferrite_core PUBLIC ferrite_runtime)

# The C interface, which runs a package with no Python. Its header is in the Python package.
file(GLOB capi_sources CONFIGURE_DEPENDS src/capi/*.cpp)
add_library(ferrite SHARED ${capi_sources})
build_in_units(ferrite)
target_compile_options(ferrite PRIVATE -Wall -Wextra -Wno-sign-compare -fvisibility=hidden)
target_include_directories(ferrite PUBLIC python/ferrite/include)
target_link_libraries(ferrite PRIVATE ferrite_runtime)
target_link_options(ferrite PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/capi/exports.map LINKER:-z,nodelete)
set_target_properties(ferrite PROPERTIES EXCLUDE_FROM_ALL ${FERRITE_SANITIZE})

if(FERRITE_ODR AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  add_custom_target(odr
    COMMAND ${CMAKE_CXX_COMPILER} -r -nostdlib -flto -flinker-output=rel -Werror=odr
            -Werror=lto-type-mismatch -o odr.o $<TARGET_OBJECTS:ferrite_runtime>
            $<TARGET_OBJECTS:ferrite_core> $<TARGET_OBJECTS:ferrite>
            $<$<TARGET_EXISTS:_core>:$<TARGET_OBJECTS:_core>>
    DEPENDS ferrite_core ferrite $<TARGET_NAME_IF_EXISTS:_core>
    COMMAND_EXPAND_LISTS VERBATIM)
elseif(FERRITE_ODR)
  add_custom_target(odr)
endif()

# The files become one string in "<name>.inc".
function(embed name)
  set(output ${CMAKE_BINARY_DIR}/generated/${name}.inc)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} "-DINPUTS=${ARGN}" -DOUTPUT=${output}
            -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${ARGN} cmake/embed.cmake
    VERBATIM)
  target_sources(ferrite_core PRIVATE ${output})
endfunction()

file(GLOB prelude_folders CONFIGURE_DEPENDS src/targets/*/prelude)
foreach(folder IN LISTS prelude_folders)
  cmake_path(GET folder PARENT_PATH target_folder)
  cmake_path(GET target_folder FILENAME target)
  file(GLOB parts CONFIGURE_DEPENDS ${folder}/*)
  embed(${target}_prelude ${parts})
endforeach()

set(fallback ${PROJECT_SOURCE_DIR}/src/runtime/attention)
embed(attention_fallback ${fallback}/job.h ${fallback}/recompute.h ${fallback}/guard.h)
# Unlike the rest of the core, it works on tensors' elements.
if(NOT FERRITE_SANITIZE)
  set_source_files_properties(${fallback}/host_guard.cpp PROPERTIES
    COMPILE_OPTIONS "-O3;-ffp-contract=off")
endif()

if(FERRITE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
               OPTIONAL_COMPONENTS Development.SABIModule)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS src/python/*.cpp)
  # nanobind can keep to the stable ABI from Python 3.12 on; for 3.11 it builds an ordinary module.
  nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  build_in_units(_core)
  get_target_property(nanobind_library _core LINK_LIBRARIES)
  list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
  set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_link_libraries(_core PRIVATE ferrite_core)
  if(SKBUILD)
    install(TARGETS _core LIBRARY DESTINATION ferrite)
    install(TARGETS ferrite LIBRARY DESTINATION ferrite/lib)
  else()
    set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/ferrite)
    set_target_properties(ferrite PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/ferrite/lib)
  endif()
endif()

if(FERRITE_TESTS)
  include(FetchContent)
  FetchContent_Declare(GTest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
  file(GLOB testing_sources CONFIGURE_DEPENDS tests/cpp/testing/*.cpp)
  add_library(ferrite_testing STATIC ${testing_sources})
  build_in_units(ferrite_testing)
  target_include_directories(ferrite_testing PUBLIC tests/cpp)
  target_link_libraries(ferrite_testing PUBLIC ferrite_core)

  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(ferrite_tests ${test_sources})
  build_in_units(ferrite_tests)
  target_compile_options(ferrite_tests PRIVATE -O0)
  target_link_libraries(ferrite_tests PRIVATE ferrite_testing GTest::gtest_main)

  # With all of the runtime, so that anything it needs of the compiler fails to link.
  add_executable(standalone tests/standalone/main.cpp)
  target_compile_options(standalone PRIVATE -O0)
  target_link_libraries(standalone PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,ferrite_runtime>)

  file(GLOB emulator_sources CONFIGURE_DEPENDS tests/emulator/*.cpp)
  add_library(cuda_emulator SHARED ${emulator_sources})
  build_in_units(cuda_emulator)
  # The checked longjmp refuses to change stacks.
  target_compile_options(cuda_emulator PRIVATE -U_FORTIFY_SOURCE)
  target_compile_definitions(cuda_emulator PRIVATE
    EMULATOR_FOLDER="${PROJECT_SOURCE_DIR}/tests/emulator" HOST_COMPILER="${CMAKE_CXX_COMPILER}")
  target_link_libraries(cuda_emulator PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(ferrite_tests cuda_emulator)

  if(FERRITE_PYTHON)
    # The linker takes this file's lowerings over the library's, which must then stand alone.
    set_property(SOURCE src/lower/ops/activations.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
    add_library(faulty_core MODULE tests/faulty/activations.cpp $<TARGET_OBJECTS:_core>)
    target_link_libraries(faulty_core PRIVATE ferrite_core ${nanobind_library})
    set_target_properties(faulty_core PROPERTIES
      PREFIX "" OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/faulty)
  endif()

  # The NVRTC that PyTorch's wheels bring, if they do.
  file(GLOB bundled_nvrtc ${Python_SITELIB}/nvidia/*/lib/libnvrtc.so.*)
  list(APPEND bundled_nvrtc libnvrtc.so)
  list(GET bundled_nvrtc 0 nvrtc)
  target_compile_definitions(ferrite_tests PRIVATE
    DEFAULT_NVRTC="${nvrtc}" CUDA_EMULATOR="$<TARGET_FILE_NAME:cuda_emulator>")
endif()
