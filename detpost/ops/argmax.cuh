// Argmax in one stage or two. The first leaves only indices, counted from the start of their part, in `bytes` each.
#include "ops/rows.cuh"

__device__ inline void store_unsigned(void* array, long long i, int bytes, unsigned long long value) {
    if (bytes == 1) ((unsigned char*)array)[i] = value;
    else if (bytes == 2) ((unsigned short*)array)[i] = value;
    else if (bytes == 4) ((unsigned*)array)[i] = value;
    else ((unsigned long long*)array)[i] = value;
}

__device__ inline unsigned long long load_unsigned(const void* array, long long i, int bytes) {
    if (bytes == 1) return ((const unsigned char*)array)[i];
    if (bytes == 2) return ((const unsigned short*)array)[i];
    return bytes == 4 ? ((const unsigned*)array)[i] : ((const unsigned long long*)array)[i];
}

// `lanes` threads search each part of each row. With a single part, this is the whole job.
extern "C" __global__ void argmax_parts(const Rows x, long long span, int lanes, void* indices, int bytes) {
    long long task = thread_number() / lanes, start = task / x.count * span, end = min(start + span, x.length);
    const char* row = row_at(x, task % x.count);
    int lane = threadIdx.x % lanes;
    Place best;
    for (long long i = start + lane; i < end; i += lanes) best.offer(place_at(x, row, i));
    best.merge_group(lanes);
    if (lane == 0 && start < end) store_unsigned(indices, task, bytes, best.index - start);
}

// A warp for each row.
extern "C" __global__ void argmax_merge(
    const Rows x, long long span, const void* partial, int bytes, long long* indices) {
    long long number = thread_number() / 32;
    if (number >= x.count) return;
    const char* row = row_at(x, number);
    Place best;
    for (long long part = threadIdx.x % 32; part * span < x.length; part += 32) {
        best.offer(place_at(x, row, part * span + load_unsigned(partial, part * x.count + number, bytes)));
    }
    best.merge_group(32);
    if (threadIdx.x % 32 == 0) indices[number] = best.index;
}
