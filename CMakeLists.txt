# Builds, for each instruction set, a library of torch ops and a Python module for requests; or else
# the one CUDA library. The ops use libtorch's stable ABI, so they load under any torch >= 2.11.
#
#   -DTORCH_ROOT=<directory of the torch package>  required
#   -DDCLMDB_PART=cpu, requests or cuda            the components build independently
#   -DCMAKE_CUDA_ARCHITECTURES=<list>              for cuda; see tools/cuda_architectures.py
cmake_minimum_required(VERSION 3.24)
project(dclmdb_ext LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_SHARED_MODULE_PREFIX "")
set(CMAKE_SKIP_RPATH ON)  # torch is always loaded first
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-fno-math-errno>")

find_library(TORCH_LIBRARY torch PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu PATHS "${TORCH_ROOT}/lib" NO_DEFAULT_PATH REQUIRED)

function(add_bindings name)
  add_library(${name} OBJECT csrc/bindings/ops.cpp)
  target_include_directories(${name} SYSTEM PRIVATE "${TORCH_ROOT}/include")
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020a000000000000 ${ARGN})
  # libtorch loads libtorch_cuda at run time, so a CPU-only build machine does not need it.
  target_link_libraries(${name} INTERFACE
    "$<$<PLATFORM_ID:Linux>:-Wl,--no-as-needed>" "${TORCH_LIBRARY}" "${TORCH_CPU_LIBRARY}")
endfunction()

if(DCLMDB_PART STREQUAL "cuda")
  enable_language(CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_bindings(cuda_bindings USE_CUDA)
  target_sources(cuda_bindings PRIVATE csrc/bindings/cuda_ops.cpp)
  add_library(cuda MODULE ${cuda_sources})
  target_compile_options(cuda PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  target_link_libraries(cuda PRIVATE cuda_bindings)
  return()
endif()

if(DCLMDB_PART STREQUAL "requests")
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(Threads REQUIRED)
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/topk*.cpp csrc/requests/*.cpp)
  add_library(bindings OBJECT csrc/bindings/requests.cpp csrc/bindings/ranking.cpp
    csrc/bindings/sequences.cpp csrc/bindings/inverted_lists.cpp)
  target_include_directories(bindings SYSTEM PRIVATE "${PYBIND11_INCLUDE}")
  target_link_libraries(bindings PUBLIC Python::Module Threads::Threads)
else()
  file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
  add_bindings(bindings)
  target_sources(bindings PRIVATE csrc/bindings/cpu_ops.cpp)
endif()

# Libraries are named after torch.backends.cpu.get_cpu_capability(), and use only its features.
function(add_cpu_library capability)
  add_library(${DCLMDB_PART}_${capability} MODULE ${sources})
  target_compile_options(${DCLMDB_PART}_${capability} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(${DCLMDB_PART}_${capability} PRIVATE bindings)
endfunction()

add_cpu_library(default)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_library(avx2 -mavx2 -mfma -mprfchw)
  add_cpu_library(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprfchw)
endif()
