cmake_minimum_required(VERSION 3.18)
project(kvpass LANGUAGES NONE)

# optimum-cli looks for commands in this namespace.
install(FILES kvpass/cli/optimum_command.py DESTINATION optimum/commands/register RENAME kvpass.py)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
endif()
# The kernels are written with GCC's and Clang's extensions.
if(MSVC OR NOT Python_FOUND)
  message(WARNING "kvpass needs GCC or Clang, and Python's headers, for its CPU kernels. It will run on torch.")
  return()
endif()

option(KVPASS_EMULATE_AVX512 "Emulate the AVX-512 kernels' intrinsics, to test them on a CPU with only AVX2" OFF)
option(KVPASS_GENERIC_ONLY "Leave out the kernels for AVX and NEON, which take most of the build's time" OFF)
option(KVPASS_QUICK_BUILD "Hardly optimise, and compile in a third of the time" OFF)
option(KVPASS_SANITIZE "Check the kernels with ASan and UBSan" OFF)
if(KVPASS_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()
if(KVPASS_QUICK_BUILD OR KVPASS_EMULATE_AVX512)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG") # for the bindings: the kernels name their own level
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The compiler knows its target. CMAKE_SYSTEM_PROCESSOR may name the machine that builds.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86)
check_cxx_symbol_exists(__AARCH64EL__ "" TARGETS_ARM)

set(SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/kvpass/kernels/cpu/csrc)
nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kvpass
  ${SOURCES}/cores.cpp
  ${SOURCES}/module.cpp ${SOURCES}/executor.cpp ${SOURCES}/openmp.cpp ${SOURCES}/packing.cpp ${SOURCES}/resolve.cpp
  ${SOURCES}/sampling.cpp ${SOURCES}/sealed_format.cpp ${SOURCES}/step.cpp ${SOURCES}/team.cpp ${SOURCES}/dispatch.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
set_source_files_properties(${SOURCES}/sampling.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

function(add_variant name)
  add_library(${name} OBJECT ${SOURCES}/variant.cpp)
  target_compile_definitions(${name} PRIVATE KVPASS_VARIANT=${name} KVPASS_SIMD="simd/${name}.h")
  # With contraction off, only the kernels' own madd() fuses, so every code path rounds alike.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing
    -Wall -Wextra ${ARGN})
  if(KVPASS_SANITIZE)
    target_compile_options(${name} PRIVATE -O0) # with the checks, optimising the tiles takes many minutes
  elseif(KVPASS_QUICK_BUILD)
    target_compile_options(${name} PRIVATE -Og)
  endif()
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(KVPASS_EMULATE_AVX512)
  set(UNTESTED -O0) # that build's tests never run these variants
endif()
add_variant(generic ${UNTESTED})
if(TARGETS_X86 AND NOT KVPASS_GENERIC_ONLY)
  target_compile_definitions(_native PRIVATE KVPASS_X86)
  set(AVX2 -mavx2 -mfma -mf16c)
  if(KVPASS_EMULATE_AVX512)
    target_compile_definitions(_native PRIVATE KVPASS_EMULATE_AVX512)
    # At -O2, the unrolled tiles in emulated vectors take minutes to compile.
    set(AVX512 ${AVX2} -O1 -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/tests/emulated/avx512.h)
    set(AVX512_BF16 ${AVX512})
  else()
    set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      list(APPEND AVX512 -Wno-maybe-uninitialized) # GCC 12 warns about its own intrinsics
    endif()
    set(AVX512_VNNI ${AVX512} -mavx512vnni)
    set(AVX512_BF16 ${AVX512_VNNI} -mavx512bf16)
    # Not emulated: that takes minutes to compile, and the other two have all of its code between them.
    add_variant(avx512_vnni ${AVX512_VNNI})
  endif()
  add_variant(avx2 ${AVX2} ${UNTESTED})
  add_variant(avx512 ${AVX512})
  add_variant(avx512_bf16 ${AVX512_BF16})
elseif(TARGETS_ARM AND NOT KVPASS_GENERIC_ONLY)
  target_compile_definitions(_native PRIVATE KVPASS_ARM)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(NEON -fno-schedule-insns) # it moves loads so far ahead that the tiles spill
  endif()
  add_variant(neon ${NEON})
  add_variant(neon_dot ${NEON} -march=armv8.2-a+dotprod)
  add_variant(neon_bf16 ${NEON} -march=armv8.2-a+dotprod+bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION kvpass/kernels/cpu)
