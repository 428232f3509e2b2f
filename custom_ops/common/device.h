// What the bindings need from the kernel runtime, declared without its headers.
#pragma once

#include "common/platform.cuh"

namespace pf::device {

const char* name();

// True for the emulator, whose kernels take CPU tensors.
bool runs_on_host_memory();

// Makes `id` the calling thread's device and returns the one that was.
int exchange(int id);

bool is_capturing(Stream stream);

void upload(void* to, const void* from, size_t bytes, Stream stream);

}  // namespace pf::device
