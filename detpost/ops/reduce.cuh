// Reductions over groups of neighbouring lanes. `lanes` is a power of two up to 32.
// The whole warp must call them, and every lane of a group gets the result.
#include "ops/keys.cuh"
#include "ops/view.cuh"

constexpr unsigned WARP = 0xffffffffu;

template <class T> __device__ inline T group_sum(T value, int lanes) {
    for (int step = lanes / 2; step; step /= 2) value += __shfl_xor_sync(WARP, value, step);
    return value;
}

__device__ inline Key group_max(Key key, int lanes) {
    for (int step = lanes / 2; step; step /= 2) key = max(key, __shfl_xor_sync(WARP, key, step));
    return key;
}

// An argmax that skips NaN and minus infinity, and remembers the second largest value.
struct Leader {
    float value = -infinity();
    float runner_up = -infinity();  // equals `value` on a tie
    int index = -1;

    // A thread must offer its indices in rising order, so that the lowest wins a tie.
    __device__ void offer(float other, int other_index) {
        if (other > value) runner_up = value, value = other, index = other_index;
        else if (other > runner_up) runner_up = other;
    }

    __device__ void merge_group(int lanes) {
        for (int step = lanes / 2; step; step /= 2) {
            float other = __shfl_xor_sync(WARP, value, step);
            float other_runner_up = __shfl_xor_sync(WARP, runner_up, step);
            int other_index = __shfl_xor_sync(WARP, index, step);
            runner_up = fmaxf(fmaxf(runner_up, other_runner_up), fminf(value, other));
            if (other > value || (other == value && other_index < index)) value = other, index = other_index;
        }
    }
};
