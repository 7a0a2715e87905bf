cmake_minimum_required(VERSION 3.18)
project(lown LANGUAGES CXX)

option(LOWN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -ffp-contract=fast)
if(LOWN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g -O1)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/kv_arena.cpp csrc/predict.cpp
                    csrc/quantize.cpp csrc/select.cpp csrc/constrained.cpp csrc/viterbi.cpp)
set_source_files_properties(csrc/constrained.cpp PROPERTIES COMPILE_DEFINITIONS LOWN_VECTOR_BYTES=16)
# A fused multiply and add would round once where the other backends round twice.
set_source_files_properties(csrc/quantize.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off
                            COMPILE_DEFINITIONS LOWN_VECTOR_BYTES=16)

# The scan of a row of logits is one source, built once for each instruction set.
function(add_row_scan name vector_bytes)
  add_library(scan_${name} OBJECT csrc/class_row.cpp csrc/predict_row.cpp)
  target_compile_definitions(scan_${name} PRIVATE LOWN_ISA=${name} LOWN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(scan_${name} PRIVATE ${ARGN})
  target_link_libraries(_C PRIVATE scan_${name})
endfunction()

add_row_scan(portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_row_scan(avx2 32 -mavx2 -mfma -mf16c)
  add_row_scan(avx512 64 -mavx512f -mavx512bw -mavx512dq -mfma)
  target_compile_definitions(_C PRIVATE LOWN_X86)
endif()

# GCC's OpenMP runtime is the one torch has loaded. A second runtime in the process can abort it.
find_package(OpenMP)
if(OpenMP_CXX_FOUND AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
endif()
