// The barriers, TMA loads and matrix descriptors of the wgmma kernels, for clusters of CLUSTER blocks.
__device__ inline void wait(u32 barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}
// Each consumer warp tells every block of the cluster that it has read a stage.
__device__ inline void release(u32 barrier, int lane) {
  if (lane >= CLUSTER) return;
  if (CLUSTER == 1) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  else asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                    ::"r"(barrier), "r"(lane) : "memory");
}
__device__ inline void sync_cluster() {
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
template <int BLOCKS>
__device__ inline void load_tile(u32 to, const TensorMap& map, u32 barrier, int inner, int outer) {
  if (BLOCKS == 1)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(inner), "r"(outer) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(inner), "r"(outer), "h"((f16)((1 << BLOCKS) - 1)) : "memory");
}
__device__ inline void load_im2col(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int n, int s, int r) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(n), "h"((f16)s), "h"((f16)r) : "memory");
}
// 128-byte swizzle, 1024 bytes between groups of 8 rows. `leading` counts only for [K,N] weights,
// where it is the distance between blocks of 64 columns.
__device__ inline u64 descriptor(u32 address, u32 leading) {
  return (address & 0x3FFFF) >> 4 | (u64)(leading >> 4) << 16 | (u64)(1024 >> 4) << 32 | 1ull << 62;
}
