// Visiting any number of distinct keys in falling order, a shared-memory load at a time.
// The whole block must call each function.
#include "ops/reduce.cuh"

constexpr int ROUND = 1024;  // the most keys that one round takes

// Bitonic sort, largest first. `keys` has room for the next power of two.
__device__ inline void block_sort(Key* keys, int count) {
    int size = 1;
    while (size < count) size *= 2;
    for (int i = count + threadIdx.x; i < size; i += blockDim.x) keys[i] = NO_KEY;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int gap = run / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
                int low = 2 * pair - (pair & (gap - 1));
                Key a = keys[low], b = keys[low + gap];
                if ((a < b) == !(low & run)) keys[low] = b, keys[low + gap] = a;
            }
            // Up to a gap of 32, a warp touches only its own 64 keys.
            int next_gap = gap > 1 ? gap / 2 : run;
            if (gap > 32 || next_gap > 32) __syncthreads();
            else __syncwarp();
        }
    }
    __syncthreads();
}

// Radix select: a cut with between ROUND / 2 and ROUND keys in [cut, limit). More than ROUND must be below the limit.
__device__ inline Key find_cut(const Key* keys, unsigned count, Key limit) {
    __shared__ unsigned histogram[256];
    __shared__ unsigned split_digit, above_split;
    Key prefix = 0;
    unsigned taken = 0;
    for (int shift = 56;; shift -= 8) {
        for (int i = threadIdx.x; i < 256; i += blockDim.x) histogram[i] = 0;
        __syncthreads();
#pragma unroll 4
        for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
            Key key = keys[i];
            if (key < limit && (key ^ prefix) >> shift < 256) atomicAdd(&histogram[key >> shift & 255], 1u);
        }
        __syncthreads();
        if (threadIdx.x < 32) {  // find the digit, from the top, whose keys no longer fit
            int first = 255 - 8 * threadIdx.x;
            unsigned own = 0;
            for (int i = 0; i < 8; i++) own += histogram[first - i];
            unsigned through = own;
            for (unsigned step = 1; step < 32; step *= 2) {
                unsigned before = __shfl_up_sync(WARP, through, step);
                if (threadIdx.x >= step) through += before;
            }
            unsigned above = taken + through - own;
            for (int i = 0; i < 8; i++) {
                unsigned here = histogram[first - i];
                if (above <= ROUND && above + here > ROUND) split_digit = first - i, above_split = above;
                above += here;
            }
        }
        __syncthreads();
        taken = above_split;
        prefix |= (Key)split_digit << shift;
        // Keys are distinct, so the last digit fills the round at the latest.
        if (taken >= ROUND / 2) return prefix + (1ull << shift);
    }
}

// Put the best of the `left` keys below `limit` into `sorted`, and return how many that is.
__device__ inline int next_round(const Key* keys, unsigned count, unsigned left, Key limit, Key* sorted) {
    __shared__ int gathered;
    int taken = count;
    if (count <= ROUND) {
        for (int i = threadIdx.x; i < taken; i += blockDim.x) sorted[i] = keys[i];
    } else {
        if (threadIdx.x == 0) gathered = 0;
        __syncthreads();
        Key cut = left > ROUND ? find_cut(keys, count, limit) : NO_KEY;
#pragma unroll 4
        for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
            Key key = keys[i];
            if (key >= cut && key < limit) sorted[atomicAdd(&gathered, 1)] = key;
        }
        __syncthreads();
        taken = gathered;
    }
    block_sort(sorted, taken);
    return taken;
}
