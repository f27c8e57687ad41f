cmake_minimum_required(VERSION 3.18)
project(kvpass LANGUAGES NONE)

# optimum-cli looks for commands in this namespace.
install(FILES kvpass/cli/optimum_command.py DESTINATION optimum/commands/register RENAME kvpass.py)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()
# The kernels are written with GCC's and Clang's extensions.
if(MSVC OR NOT Python_FOUND)
  message(WARNING "kvpass needs GCC or Clang, and Python's headers, for its CPU kernels. It will run on torch.")
  return()
endif()

option(KVPASS_EMULATED "Emulate AVX-VNNI, AVX-512 and AMX, to test their kernels on a CPU with only AVX2" OFF)
option(KVPASS_GENERIC_ONLY "Leave out the kernels for AVX and NEON, which take most of the build's time" OFF)
option(KVPASS_QUICK_BUILD "Hardly optimise, for tests that do not depend on speed" OFF)
option(KVPASS_WARNINGS "Turn on the compiler's warnings, some of which take time to find" OFF)
option(KVPASS_SANITIZE "Check the kernels with ASan and UBSan" OFF)
if(KVPASS_WARNINGS)
  set(WARNINGS -Wall -Wextra)
endif()
if(KVPASS_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=address,undefined)
endif()
# For the bindings, which take microseconds of a step. The kernels name their own level.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
if(KVPASS_QUICK_BUILD OR KVPASS_EMULATED)
  set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
endif()

# Half of the time of a small file goes into the standard headers.
option(CMAKE_UNITY_BUILD "Compile each variant as one file. Without this, a changed file recompiles alone" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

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

# The kernels are unrolled by hand, and these passes only cost time to compile. -O1 goes too far: without the
# second CSE and more, tiles copy their sums from register to register, and some run at half the speed.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND TARGETS_X86 AND NOT KVPASS_EMULATED)
  set(SKIPPED_PASSES tree-vrp tree-pre tree-pta tree-bit-ccp tree-reassoc code-hoisting thread-jumps crossjumping
    schedule-insns2 peephole2 ipa-cp ipa-sra ipa-icf ipa-modref partial-inlining inline-functions)
  list(TRANSFORM SKIPPED_PASSES PREPEND -fno-)
  if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
    list(REMOVE_ITEM SKIPPED_PASSES -fno-ipa-modref)
  endif()
  add_compile_options(${SKIPPED_PASSES} --param=ggc-min-heapsize=262144) # KiB, before it collects garbage
endif()

set(SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/kvpass/kernels/cpu/csrc)
set(FAMILIES products attention rowwise recurrent)
list(TRANSFORM FAMILIES REPLACE .+ ${SOURCES}/ops/\\0.cpp OUTPUT_VARIABLE CHECKS)
list(TRANSFORM FAMILIES REPLACE .+ ${SOURCES}/kernels/\\0.cpp OUTPUT_VARIABLE KERNELS)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN kvpass
  ${CHECKS} ${SOURCES}/cores.cpp
  ${SOURCES}/module.cpp ${SOURCES}/executor.cpp ${SOURCES}/openmp.cpp ${SOURCES}/packing.cpp ${SOURCES}/var.cpp
  ${SOURCES}/sealed_format.cpp ${SOURCES}/step.cpp ${SOURCES}/team.cpp ${SOURCES}/dispatch.cpp)
target_compile_options(_native PRIVATE ${WARNINGS})
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# A variant has all the kernels, unless it EXTENDS a base variant WITH those of a file in extensions/.
function(add_variant name)
  cmake_parse_arguments(PARSE_ARGV 1 its "" "EXTENDS;WITH" FLAGS)
  if(its_EXTENDS)
    get_target_property(full ${its_EXTENDS} FULL_VARIANT)
    add_library(${name} OBJECT ${SOURCES}/extension.cpp)
    target_compile_definitions(${name} PRIVATE KVPASS_BASE=${its_EXTENDS} KVPASS_EXTENSION="extensions/${its_WITH}.h")
  else()
    set(full ${name})
    add_library(${name} OBJECT ${KERNELS} ${SOURCES}/variant.cpp ${SOURCES}/sampling.cpp)
  endif()
  set_target_properties(${name} PROPERTIES FULL_VARIANT ${full})
  target_compile_definitions(${name} PRIVATE KVPASS_VARIANT=${name} KVPASS_FULL_VARIANT=${full}
    KVPASS_SIMD="simd/${name}.h")
  # With contraction off, only the kernels' own madd() fuses, so every code path rounds alike.
  target_compile_options(${name} PRIVATE -O2 -ffp-contract=off -fno-math-errno -fno-strict-aliasing
    ${WARNINGS} ${its_FLAGS})
  if(KVPASS_SANITIZE OR KVPASS_EMULATED)
    target_compile_options(${name} PRIVATE -O0) # optimising the tiles then takes many minutes
  elseif(KVPASS_QUICK_BUILD)
    target_compile_options(${name} PRIVATE -Og)
  endif()
  target_include_directories(${name} PRIVATE ${SOURCES})
  target_sources(_native PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# The longest to compile come first, so that no core is left idle at the end.
if(TARGETS_X86 AND NOT KVPASS_GENERIC_ONLY)
  target_compile_definitions(_native PRIVATE KVPASS_X86)
  set(AVX2 -mavx2 -mfma -mf16c)
  if(KVPASS_EMULATED)
    set(EMULATED ${CMAKE_CURRENT_SOURCE_DIR}/tests/emulated)
    target_compile_definitions(_native PRIVATE KVPASS_EMULATED)
    target_sources(_native PRIVATE ${EMULATED}/intrinsics.cpp ${EMULATED}/tiles.cpp)
    set_source_files_properties(${EMULATED}/intrinsics.cpp ${EMULATED}/tiles.cpp
      PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-O3;-ffp-contract=off;-Wno-psabi;${AVX2}")
    add_library(tile_traps MODULE ${EMULATED}/tile_traps.cpp ${EMULATED}/tiles.cpp)
    target_link_libraries(tile_traps PRIVATE ${CMAKE_DL_LIBS})
    foreach(flags AVX2_VNNI AVX512 AVX512_VNNI AVX512_BF16)
      set(${flags} ${AVX2} -Wno-psabi -include ${EMULATED}/intrinsics.h)
    endforeach()
    list(APPEND AVX2_VNNI -DKVPASS_KEEPS_ASSEMBLY)
    set(TILES ${EMULATED}/tiles.h)
  else()
    set(AVX2_VNNI ${AVX2} -mavxvnni)
    set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
      list(APPEND AVX512 -Wno-uninitialized -Wno-maybe-uninitialized) # GCC 12 warns about its own intrinsics
    endif()
    set(AVX512_VNNI ${AVX512} -mavx512vnni)
    set(AVX512_BF16 ${AVX512_VNNI} -mavx512bf16)
    set(TILES ${SOURCES}/simd/tiles.h)
  endif()
  add_variant(avx512 FLAGS ${AVX512})
  add_variant(avx2 FLAGS ${AVX2})
  add_variant(avx512_vnni EXTENDS avx512 WITH byte_dot FLAGS ${AVX512_VNNI})
  add_variant(avx512_bf16 EXTENDS avx512_vnni WITH bf16_dot FLAGS ${AVX512_BF16})

  # An older compiler or assembler builds all but these two.
  include(CheckCXXSourceCompiles)
  string(JOIN " " CMAKE_REQUIRED_FLAGS ${AVX2_VNNI})
  check_cxx_source_compiles([[
    #include <immintrin.h>
    __m256i x;
    int main() { x = _mm256_dpbusd_avx_epi32(x, x, x); }]] BUILDS_AVX_VNNI)
  unset(CMAKE_REQUIRED_FLAGS)
  check_cxx_source_compiles("
    #include \"${SOURCES}/simd/tiles.h\"
    int main() { kvpass::tiles::multiply_bf16<0, 1, 2>(); }" BUILDS_AMX)
  if(BUILDS_AVX_VNNI)
    add_variant(avx2_vnni EXTENDS avx2 WITH byte_dot FLAGS ${AVX2_VNNI})
    target_compile_definitions(_native PRIVATE KVPASS_AVX_VNNI)
  endif()
  if(BUILDS_AMX)
    add_variant(amx EXTENDS avx512_bf16 WITH tiles FLAGS ${AVX512_BF16})
    target_sources(_native PRIVATE ${SOURCES}/tile_access.cpp)
    target_compile_definitions(amx PRIVATE KVPASS_TILES="${TILES}")
    target_compile_definitions(_native PRIVATE KVPASS_TILES="${TILES}")
  endif()
elseif(TARGETS_ARM AND NOT KVPASS_GENERIC_ONLY)
  target_compile_definitions(_native PRIVATE KVPASS_ARM)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    set(NEON -fno-schedule-insns) # it moves loads so far ahead that the tiles spill
  endif()
  add_variant(neon FLAGS ${NEON})
  add_variant(neon_dot EXTENDS neon WITH byte_dot FLAGS ${NEON} -march=armv8.2-a+dotprod)
  add_variant(neon_bf16 EXTENDS neon_dot WITH bf16_dot FLAGS ${NEON} -march=armv8.2-a+dotprod+bf16)
endif()
add_variant(generic)

install(TARGETS _native LIBRARY DESTINATION kvpass/kernels/cpu)
