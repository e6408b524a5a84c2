cmake_minimum_required(VERSION 3.24)
project(fastseg LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(sources csrc/bindings.cpp csrc/cpu.cpp csrc/cpu/convolve.cpp)

# CUDA is optional: setup.py names a compiler when it finds one. It must be enabled before
# pybind11_add_module.
if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  list(APPEND sources csrc/cuda.cu)
else()
  list(APPEND sources csrc/no_cuda.cpp)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_native NO_EXTRAS ${sources})

if(CMAKE_CUDA_COMPILER)
  # sm_80 code runs on every 8.x card, and the sm_90 PTX on any later one that is not listed.
  set(architectures 80-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100-real 120-real)
  endif()
  # With a static runtime the module imports on a machine that has no driver.
  set_target_properties(_native PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)

  add_library(hopper OBJECT csrc/hopper/conv.cu)
  set_target_properties(hopper PROPERTIES CUDA_ARCHITECTURES 90a-real CUDA_RUNTIME_LIBRARY Static
                                          POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
  target_link_libraries(_native PRIVATE hopper)
endif()

# Or GCC would not vectorise a loop that chooses between two computed values.
target_compile_options(_native PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-trapping-math>)

# torch loads the same OpenMP runtime, so both share one pool of threads.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
endif()

# The convolutions are compiled once for each instruction set, and chosen at run time. On ARM the baseline is NEON.
function(add_convolutions set)
  add_library(${set} OBJECT csrc/cpu/kernels.cpp)
  set_target_properties(${set} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${set} PRIVATE FASTSEG_SET=${set})
  target_compile_options(${set} PRIVATE -O2 -ffp-contract=fast -fno-trapping-math -fopenmp-simd ${ARGN})
  # On ARM, GCC's early scheduling pushes the sums out of the registers.
  target_compile_options(${set} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  target_link_libraries(_native PRIVATE ${set})
endfunction()

add_convolutions(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_convolutions(avx2 -mavx2 -mfma)
  add_convolutions(avx512 -mavx512f -mfma -mprefer-vector-width=512)
endif()
