// sm_90a: a persistent kernel in which one producer warp feeds consumer warpgroups through TMA.
// Knobs: BM BN BK STAGES CONSUMERS CLUSTER TMA_STORE CONV W_KN (weights stored [K,N]).
// Needs K % 8 == 0 and N % 8 == 0 (C % 64 with CONV). hopper.py supplies wgmma() for this BN.
struct __align__(64) TensorMap { u64 opaque[16]; };

constexpr int MI = BM / CONSUMERS / 64;  // 64-row instructions per warpgroup
constexpr int SLABS = BK / 64;           // a slab is 64 values of K: one 128-byte swizzled row
constexpr int A_BYTES = BM * BK * 2, STAGE_BYTES = (BM + BN) * BK * 2;
constexpr int STORE_WIDTH = BN % 64 == 0 ? 64 : BN % 32 == 0 ? 32 : 16;

#include "hopper.cuh"

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32, 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
kernel(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w,
       const __grid_constant__ TensorMap c_map,
       f16* c, float4* partials, int* counters, PROBLEM AND_FRAME) {
  FIX_SIZES
  extern __shared__ char memory[];
  // `_shared_bytes` in wgmma.py sizes these regions.
  const u32 tiles = (shared_address(memory) + 1023) & ~1023, staging = tiles + STAGES * STAGE_BYTES;
  const u32 full = staging + TMA_STORE * BM * BN * 2, empty = full + 8 * STAGES;
  int* arrived = (int*)(memory + (empty + 8 * STAGES - shared_address(memory)));
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), rank = blockIdx.x % CLUSTER;
  const int tiles_m = ceil_div(p.M, BM * CLUSTER), tiles_n = ceil_div(p.N, BN), items = tiles_m * tiles_n * p.splits;

  if (threadIdx.x == 128 * CONSUMERS) {
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&a), "l"(&w));
    if (TMA_STORE) asm volatile("prefetch.tensormap [%0];" ::"l"(&c_map));
    for (int s = 0; s < STAGES; s++) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full + 8 * s));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty + 8 * s), "n"(4 * CONSUMERS * CLUSTER));
    }
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  }
  sync_cluster();

  int stage = 0, parity = 0;
  auto advance = [&] { if (++stage == STAGES) stage = 0, parity ^= 1; };

  if (warp == 4 * CONSUMERS) {  // the producer
    if (lane == 0)
      for (int item = blockIdx.x / CLUSTER; item < items; item += gridDim.x / CLUSTER) {
        const Work work = locate(item, tiles_m, tiles_n, p);
        const int m0 = (work.m * CLUSTER + rank) * BM, n0 = work.n * BN;
#if CONV
        const int left = m0 % p.Q * p.stride - p.pad, top = m0 / p.Q % p.P * p.stride - p.pad, image = m0 / (p.P * p.Q);
        int channel = work.k_begin * BK % p.C, s = work.k_begin * BK / p.C % p.S, r = work.k_begin * BK / p.C / p.S;
#endif
        for (int step = work.k_begin; step < work.k_end; step++, advance()) {
          const u32 barrier = full + 8 * stage, to = tiles + stage * STAGE_BYTES;
          wait(empty + 8 * stage, parity ^ 1);
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(STAGE_BYTES) : "memory");
#pragma unroll
          for (int slab = 0; slab < SLABS; slab++) {
            const int k = step * BK + slab * 64;
            const u32 to_a = to + slab * BM * 128, to_w = to + A_BYTES + slab * BN * 128;
#if CONV
            load_im2col(to_a, a, barrier, k < p.K ? channel : p.C, left, top, image, s, k < p.K ? r : 0);
            if ((channel += 64) == p.C && (channel = 0, ++s == p.S)) s = 0, r++;
#else
            load_tile<1>(to_a, a, barrier, k, m0);
#endif
            // The blocks of a cluster share the weights: each loads its part for all of them.
            if (W_KN)
              for (int j = 0; j < BN / 64; j++)
                load_tile<CLUSTER>(to_w + j * 8192 + rank * (8192 / CLUSTER), w, barrier, n0 + j * 64,
                                   k + rank * (64 / CLUSTER));
            else
              load_tile<CLUSTER>(to_w + rank * (BN / CLUSTER) * 128, w, barrier, k, n0 + rank * (BN / CLUSTER));
          }
        }
      }
  } else {  // the consumers
    float acc[MI * BN / 2];
    for (int item = blockIdx.x / CLUSTER; item < items; item += gridDim.x / CLUSTER) {
      const Work work = locate(item, tiles_m, tiles_n, p);
      int previous = 0;
#pragma unroll
      for (int i = 0; i < MI * BN / 2; i++) acc[i] = 0;
      for (int step = work.k_begin; step < work.k_end; step++, advance()) {
        const u32 from = tiles + stage * STAGE_BYTES;
        wait(full + 8 * stage, parity);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int k = 0; k < BK / 16; k++)
#pragma unroll
          for (int i = 0; i < MI; i++)
            wgmma(acc + i * BN / 2, descriptor(from + (k / 4 * BM + (warp / 4 * MI + i) * 64) * 128 + k % 4 * 32, 16),
                  descriptor(from + A_BYTES + k / 4 * BN * 128 + k % 4 * (W_KN ? 2048 : 32), W_KN ? 8192 : 16));
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (step > work.k_begin) release(empty + 8 * previous, lane);
        previous = stage;
      }
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
      for (int i = 0; i < MI * BN / 2; i++) asm volatile("" : "+f"(acc[i])::"memory");  // no read may move above the wait
      release(empty + 8 * previous, lane);

      if (p.splits > 1 &&
          !reduce_splits<MI * BN / 2, 128 * CONSUMERS>(acc, partials, counters, arrived,
                                                       work.tile * CLUSTER + rank, work.split, p.splits))
        continue;
      const int row = (work.m * CLUSTER + rank) * BM + warp / 4 * MI * 64 + warp % 4 * 16, n0 = work.n * BN;
#if FUSED
      const Frame frame = FRAME;
#pragma unroll
      for (int j = 0; j < MI * BN; j += 8)
        finish_fragment<!TMA_STORE>(&frame, 0, acc + j / 2, row + j / BN * 64, n0 + j % BN, p);
#endif
#if TMA_STORE
      // Each warp stages and stores its own 16 rows, so the epilogue needs no block-wide barrier.
      const u32 mine = staging + warp * MI * BN * 32;
      if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      __syncwarp();
#pragma unroll
      for (int j = 0; j < MI * BN / 16; j++) {
        const float* d = acc + 8 * j;
        u32 to = mine + j * 16 / STORE_WIDTH * STORE_WIDTH * 32 +
                 (lane % 16 * STORE_WIDTH + j * 16 % STORE_WIDTH + lane / 16 * 8) * 2;
        to ^= (to >> 7 & STORE_WIDTH / 8 - 1) << 4;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                     ::"r"(to), "r"(pack_f16(d[0], d[1])), "r"(pack_f16(d[2], d[3])), "r"(pack_f16(d[4], d[5])), "r"(pack_f16(d[6], d[7])) : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane == 0) {
#pragma unroll
        for (int j = 0; j < MI * BN; j += STORE_WIDTH)
          asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                       ::"l"(&c_map), "r"(mine + j * 32), "r"(n0 + j % BN), "r"(row + j / BN * 64) : "memory");
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      }
#elif !FUSED
#pragma unroll
      for (int j = 0; j < MI * BN; j += 8) store_fragment(c, acc + j / 2, row + j / BN * 64, n0 + j % BN, p);
#endif
    }
    if (TMA_STORE && lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
  if (CLUSTER > 1) sync_cluster();  // a block must outlive its neighbour's arrivals on its barriers
}
