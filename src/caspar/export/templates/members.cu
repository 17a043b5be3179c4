// The kernel of a batch. It is compiled apart, as its indices have 32 bits.
#include <cuda_runtime.h>

#include "members.cuh"

long @name@_resident_blocks() {
  int device = 0, processors = 0, blocks = 0;
  cudaGetDevice(&device), cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, members, BLOCK, 0);
  return processors * blocks;
}

void @name@_launch_members(const wide *fields, size_t bytes, long blocks, cudaStream_t stream) {
  cudaMemcpyToSymbolAsync(batch, fields, bytes, 0, cudaMemcpyHostToDevice, stream);
  members<<<blocks, BLOCK, 0, stream>>>();
}
