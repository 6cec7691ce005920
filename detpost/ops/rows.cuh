// Arrays of any shape seen as rows, and an exact order for values of any type.
#include "ops/reduce.cuh"

constexpr int THREADS = 128;  // in a block, unless a kernel says otherwise

// ROWS in gpu/views.py. The axes that number the rows come innermost first.
struct Rows {
    const char* data;  // null where there is no array
    long long lengths[8];
    long long strides[8];
    long long count;
    long long length;  // of a row
    long long step;  // in bytes, along a row
    int axes;
    int type;
};

__device__ inline const char* row_at(const Rows& rows, long long row) {
    if (rows.axes == 1) return rows.data + row * rows.strides[0];
    const char* at = rows.data;
#pragma unroll
    for (int axis = 0; axis < 8; axis++) {
        if (axis < rows.axes) at += row % rows.lengths[axis] * rows.strides[axis], row /= rows.lengths[axis];
    }
    return at;
}

__device__ inline long long thread_number() { return (long long)blockIdx.x * THREADS + threadIdx.x; }

// Ranks compare as their values do, with NaN lowest. Types of up to 32 bits leave the low half zero, for an index.
typedef unsigned long long Rank;

constexpr Rank SIGN = 1ull << 63;

__device__ inline Rank float_rank(float value) { return value == value ? make_key(value, ~0u) : 0; }

__device__ inline Rank rank_at(const char* at, int type) {
    if (type == F32) return float_rank(load<float>(at));
    if (type == F16) return float_rank(load<Half>(at));
    if (type == U8) return (Rank)*(const unsigned char*)at << 32 ^ SIGN;
    if (type == U32) return (Rank)*(const unsigned*)at << 32;
    if (type != F64 && type != I64 && type != U64) return (Rank)(long long)load_any(at, type) << 32 ^ SIGN;
    Rank bits = *(const Rank*)at;
    if (type != F64) return type == I64 ? bits ^ SIGN : bits;
    return (bits & ~SIGN) > 0x7ffull << 52 ? 0 : bits > SIGN ? ~bits : bits | SIGN;
}

__device__ inline Rank rank_of_zero(int type) { return type == U32 || type == U64 ? 0 : SIGN; }

// A place in a row. The default comes after every real one.
struct Place {
    Rank rank = 0;
    long long index = 0x7fffffffffffffffll;

    __device__ bool precedes(const Place& other) const {
        return rank > other.rank || (rank == other.rank && index < other.index);
    }

    __device__ void offer(const Place& other) {
        if (other.precedes(*this)) *this = other;
    }

    __device__ void merge_group(int lanes) {
        for (int step = lanes / 2; step; step /= 2) {
            offer({__shfl_xor_sync(WARP, rank, step), __shfl_xor_sync(WARP, index, step)});
        }
    }
};

__device__ inline Place place_at(const Rows& rows, const char* row, long long index) {
    return {rank_at(row + index * rows.step, rows.type), index};
}
