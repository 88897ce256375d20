// sm_90a: wgmma.cu with more ways to fill the SMs, for a programmatic dependent launch: it sets up its barriers and
// prefetches weights into L2 while the kernel before it is still running.
// Knobs: BM BN BK STAGES CONSUMERS TURNS SWAP CLUSTER_M CLUSTER_N TMA_STORE CONV, and CLUSTER, the blocks in one.
// With REALLOCATE, the producer's warpgroup gives up registers to two consumers: 40 + 2 * 232 = 3 * 168.
struct __align__(64) TensorMap { u64 opaque[16]; };
#include "hopper.cuh"

constexpr int TEAM = TURNS ? 1 : CONSUMERS;                     // the warpgroups that share a tile
constexpr int ROWS = SWAP ? BN : BM, COLUMNS = SWAP ? BM : BN;  // of the tile, as wgmma sees it
constexpr int MI = ROWS / TEAM / 64, SUMS = MI * COLUMNS / 2;
constexpr int X_BYTES = BM * BK * 2, STAGE_BYTES = (BM + BN) * BK * 2;
constexpr int STORE_WIDTH = BN % 64 == 0 ? 64 : BN % 32 == 0 ? 32 : 16;
constexpr int RING_BYTES = 4096, BOX_BYTES = 32 * STORE_WIDTH;  // each warp stages its output in a ring of boxes

// Run-time knobs: the rows of tiles that are walked together, and how many slabs (64 values of K) of its first
// piece's weights a block prefetches.
struct Walk { int band, prefetch; };
// Some of one tile's steps of K: number `share` of its `shares`, which are parked from `slot` on.
struct Piece { int m0, n0, k_begin, k_end, tile, share, shares, slot; };

// Stream-K. The tiles that would not fill a wave are laid end to end, and their steps are divided evenly among up to
// p.splits clusters a tile. A cluster's part touches two tiles at most, in rounds 0 and 1. Later rounds are whole tiles.
__device__ inline bool next_piece(int& round, Piece& piece, const Problem& p, int band) {
  const int me = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER, rank = blockIdx.x % CLUSTER;
  const int tiles_m = ceil_div(p.M, BM * CLUSTER_M), tiles_n = ceil_div(p.N, BN * CLUSTER_N), steps = ceil_div(p.K, BK);
  const int streamed = p.splits > 1 ? tiles_m * tiles_n % clusters : 0;
  const int sharers = min(clusters, streamed * p.splits), total = streamed * steps;
  piece = {0, 0, 0, steps, 0, 0, 1, 0};
  if (round < 2 && me < sharers) {
    piece.tile = me * total / sharers / steps + round;
    const int before = piece.tile * steps, first = ((before + 1) * sharers - 1) / total;
    piece.k_begin = max(me * total / sharers - before, 0), piece.k_end = min((me + 1) * total / sharers - before, steps);
    piece.share = me - first, piece.shares = ((before + steps) * sharers - 1) / total - first + 1;
    piece.slot = 2 * clusters * rank + first + piece.tile;
  }
  if (round >= 2 || me >= sharers || piece.k_end <= 0) {
    round = max(round, 2), piece = {0, 0, 0, steps, streamed + me + (round - 2) * clusters, 0, 1, 0};
    if (piece.tile >= tiles_m * tiles_n) return false;
  }
  const int top = piece.tile / (band * tiles_n) * band, within = piece.tile - top * tiles_n, rows = min(band, tiles_m - top);
  piece.m0 = ((top + within % rows) * CLUSTER_M + rank % CLUSTER_M) * BM;
  piece.n0 = (within / rows * CLUSTER_N + rank / CLUSTER_M) * BN;
  return round++, true;
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + (REALLOCATE ? 128 : 32), 1)
#if CLUSTER > 1
__cluster_dims__(CLUSTER, 1, 1)
#endif
kernel(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap y_map,
       Walk walk, f16* y, float4* partials, int* counters, PROBLEM AND_FRAME) {
  FIX_SIZES
  extern __shared__ char memory[];
  const u32 tiles = (shared_address(memory) + 1023) & ~1023, rings = tiles + STAGES * STAGE_BYTES;
  const u32 full = rings + TMA_STORE * 4 * CONSUMERS * RING_BYTES, empty = full + 8 * STAGES, turns = empty + 8 * STAGES;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0), rank = blockIdx.x % CLUSTER;

  if (threadIdx.x == 128 * CONSUMERS) {
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&x), "l"(&w));
    if (TMA_STORE) asm volatile("prefetch.tensormap [%0];" ::"l"(&y_map));
    for (int b = 0; b < 2 * STAGES + 2 * TURNS; b++)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full + 8 * b), "r"(b < STAGES ? 1 : b < 2 * STAGES ? 4 * TEAM * CLUSTER : 4));
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  }
  int stage = 0, parity = 0, round = 0;
  auto advance = [&] { if (++stage == STAGES) stage = 0, parity ^= 1; };
  Piece piece;
  bool more = next_piece(round, piece, p, walk.band);
  const int x_part = rank / CLUSTER_M * (BM / CLUSTER_N), w_part = rank % CLUSTER_M * (BN / CLUSTER_M);

  // L2 is coherent, so this is safe even if the kernel before writes the weights. The blocks of a band share the work.
  if (more && threadIdx.x < 128) {
    const int sharers = min(walk.band, ceil_div(p.M, BM * CLUSTER_M)), mine = piece.m0 / (BM * CLUSTER_M) % sharers;
    const int end = min(piece.k_end * BK, min(piece.k_begin * BK + walk.prefetch * 64, p.K));
    for (int k = piece.k_begin * BK + (threadIdx.x * sharers + mine) * 64; k < end; k += 128 * sharers * 64)
      asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&w), "r"(k), "r"(piece.n0 + w_part) : "memory");
  }
  sync_cluster();
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");

  if (warp >= 4 * CONSUMERS) {
#if REALLOCATE
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
#endif
    for (; more && threadIdx.x == 128 * CONSUMERS; more = next_piece(round, piece, p, walk.band)) {
#if CONV
      const int left = piece.m0 % p.Q * p.stride - p.pad, top = piece.m0 / p.Q % p.P * p.stride - p.pad, image = piece.m0 / (p.P * p.Q);
      int channel = piece.k_begin * BK % p.C, s = piece.k_begin * BK / p.C % p.S, r = piece.k_begin * BK / p.C / p.S;
#endif
      for (int step = piece.k_begin; step < piece.k_end; step++, advance()) {
        const u32 barrier = full + 8 * stage, to = tiles + stage * STAGE_BYTES;
        wait(empty + 8 * stage, parity ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "n"(STAGE_BYTES) : "memory");
        // Of an operand that a cluster shares, each block loads its part for all.
#pragma unroll
        for (int slab = 0; slab < BK / 64; slab++) {
#if CONV
          static_assert(CLUSTER_N == 1);
          const bool inside = BK == 64 || step * BK + slab * 64 < p.K;  // past K, an absent channel gives zeros
          load_im2col(to + slab * BM * 128, x, barrier, inside ? channel : p.C, left, top, image, s, inside ? r : 0);
          if ((channel += 64) == p.C && (channel = 0, ++s == p.S)) s = 0, r++;
#else
          load_tile<CLUSTER_N>(to + (slab * BM + x_part) * 128, x, barrier, step * BK + slab * 64, piece.m0 + x_part);
#endif
          load_tile<CLUSTER_M>(to + X_BYTES + (slab * BN + w_part) * 128, w, barrier, step * BK + slab * 64, piece.n0 + w_part);
        }
      }
    }
  } else {
#if REALLOCATE
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
#endif
    const int consumer = warp / 4, first_row = consumer % TEAM * MI * 64;
    float acc[SUMS];
    for (int count = 0, box = 0; more; count++, more = next_piece(round, piece, p, walk.band)) {
      // Two consumers take alternate tiles, and one multiplies while the other stores.
      if (TURNS && count % 2 != consumer) {
        stage += piece.k_end - piece.k_begin, parity ^= stage / STAGES % 2, stage %= STAGES;
        continue;
      }
      if (TURNS && count) wait(turns + 8 * consumer, (count - 1) / 2 % 2);
      int previous = 0;
#pragma unroll
      for (int i = 0; i < SUMS; i++) acc[i] = 0;
      for (int step = piece.k_begin; step < piece.k_end; step++, advance()) {
        const u32 from = tiles + stage * STAGE_BYTES, rows = from + SWAP * X_BYTES, columns = from + !SWAP * X_BYTES;
        wait(full + 8 * stage, parity);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int k = 0; k < BK / 16; k++)
#pragma unroll
          for (int i = 0; i < MI; i++)
            wgmma(acc + i * COLUMNS / 2, descriptor(rows + (k / 4 * ROWS + first_row + i * 64) * 128 + k % 4 * 32, 16),
                  descriptor(columns + k / 4 * COLUMNS * 128 + k % 4 * 32, 16));
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (step > piece.k_begin) release(empty + 8 * previous, lane);
        previous = stage;
      }
      if (TURNS && lane == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(turns + 8 * (consumer ^ 1)) : "memory");
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
      for (int i = 0; i < SUMS; i++) asm volatile("" : "+f"(acc[i])::"memory");  // no read may move above the wait
      release(empty + 8 * previous, lane);

      int* arrived = (int*)(memory + (turns + 16 - shared_address(memory)));
      if (!TURNS && piece.shares > 1 &&
          !reduce_splits<SUMS, 128 * TEAM>(acc, partials + (u64)piece.slot * (BM * BN / 4), counters + piece.tile * CLUSTER + rank,
                                           arrived, 0, piece.share, piece.shares))
        continue;
      const int row = (SWAP ? piece.n0 : piece.m0) + first_row + warp % 4 * 16;
#if FUSED
      const Frame frame = FRAME;
#endif
#if SWAP
#pragma unroll
      for (int i = 0; i < SUMS; i++) {
        const int m = piece.m0 + 2 * i % COLUMNS / 8 * 8 + lane % 4 * 2 + i % 2, n = row + 2 * i / COLUMNS * 64 + i % 4 / 2 * 8 + lane / 4;
#if FUSED
        if (m < p.M && n < p.N) finish(&frame, 0, m, n, 0, ALL, acc + i);
#else
        if (m < p.M && n < p.N) y[(u64)m * p.N + n] = (f16)pack_f16(acc[i], 0);
#endif
      }
#elif FUSED
#pragma unroll
      for (int j = 0; j < MI * BN; j += 8) finish_fragment<!TMA_STORE>(&frame, 0, acc + j / 2, row + j / BN * 64, piece.n0 + j % BN, p);
#endif
#if TMA_STORE
#pragma unroll
      for (int j = 0; j < MI * BN; j += STORE_WIDTH, box = (box + BOX_BYTES) % RING_BYTES) {
        const u32 staged = rings + warp * RING_BYTES + box;
        if (lane == 0) asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(RING_BYTES / BOX_BYTES - 1) : "memory");
        __syncwarp();
#pragma unroll
        for (int column = 0; column < STORE_WIDTH; column += 16) {
          const float* d = acc + (j + column) / 2;
          const u32 to = staged + (lane % 16 * STORE_WIDTH + column + lane / 16 * 8) * 2;
          asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to ^ (to >> 7 & STORE_WIDTH / 8 - 1) << 4),
                       "r"(pack_f16(d[0], d[1])), "r"(pack_f16(d[2], d[3])), "r"(pack_f16(d[4], d[5])), "r"(pack_f16(d[6], d[7])) : "memory");
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (lane == 0) {
          asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
                       ::"l"(&y_map), "r"(staged), "r"(piece.n0 + j % BN), "r"(row + j / BN * 64) : "memory");
          asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }
      }
#endif
    }
    if (TMA_STORE && lane == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
  if (CLUSTER > 1) sync_cluster();  // a block must outlive its neighbour's arrivals on its barriers
}
