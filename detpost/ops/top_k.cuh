// Top-k in two ways. Values are copied bit for bit, `bytes` each.
#include "ops/argmax.cuh"
#include "ops/sort.cuh"

// `lanes` threads pass over a row k times. It needs no workspace.
extern "C" __global__ void top_k_by_passes(
    const Rows x, long long k, int lanes, void* values, int bytes, long long* indices) {
    long long number = thread_number() / lanes, length = number < x.count ? x.length : 0;
    const char* row = row_at(x, number % x.count);
    int lane = threadIdx.x % lanes;
    Place last = {~0ull, -1};
    for (long long out = number * k; out < (number + 1) * k; out++) {
        Place best;
        for (long long i = lane; i < length; i += lanes) {
            Place place = place_at(x, row, i);
            if (last.precedes(place)) best.offer(place);
        }
        best.merge_group(lanes);
        last = best;
        if (lane == 0 && length) {
            indices[out] = best.index;
            store_unsigned(values, out, bytes, load_unsigned(row + best.index * x.step, 0, bytes));
        }
    }
}

// A block for each row, with a key for each element. For types of up to 32 bits.
extern "C" __global__ void top_k_by_sorting(
    const Rows x, long long k, unsigned long long* workspace, void* values, int bytes, long long* indices) {
    __shared__ Key sorted[ROUND];
    const char* row = row_at(x, blockIdx.x);
    Key* keys = workspace + blockIdx.x * x.length;
    // Counting from 1 keeps the largest value's key below ABOVE_ALL_KEYS.
    for (unsigned i = threadIdx.x; i < x.length; i += blockDim.x) keys[i] = place_at(x, row, i).rank | ~(i + 1);
    __syncthreads();
    Key limit = ABOVE_ALL_KEYS;
    for (long long done = 0; done < k;) {
        int count = next_round(keys, x.length, x.length - done, limit, sorted);
        limit = sorted[count - 1];
        for (int i = threadIdx.x; i < count && done + i < k; i += blockDim.x) {
            long long index = key_index(sorted[i]) - 1, out = blockIdx.x * k + done + i;
            indices[out] = index;
            store_unsigned(values, out, bytes, load_unsigned(row + index * x.step, 0, bytes));
        }
        done += count;
        __syncthreads();
    }
}
