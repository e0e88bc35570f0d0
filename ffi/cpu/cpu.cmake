# Files for newer instruction sets come last: where several files emit the same inline function,
# the linker keeps the first copy, and that one must run on every processor.
add_native_module(_cpu
  ffi/bindings/cpu_module.cc ffi/cpu/moe.cc ffi/cpu/matmul.cc ffi/cpu/outer.cc ffi/cpu/threads.cc
  ffi/cpu/instruction_sets.cc ffi/cpu/isa/portable.cc)

function(add_instruction_set name)
  target_sources(_cpu PRIVATE ffi/cpu/isa/${name}.cc)
  set_source_files_properties(ffi/cpu/isa/${name}.cc PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw)
  add_instruction_set(avx512_vnni -mavx512f -mavx512bw -mavx512vnni)
  add_instruction_set(avx512_bf16 -mavx512f -mavx512bw -mavx512vbmi -mavx512bf16)
  add_instruction_set(amx -mavx512f -mavx512bw -mavx512vbmi -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon_dot -march=armv8.2-a+dotprod)
endif()
