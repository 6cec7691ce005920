// The kernels behind metrics.py. Arrays without an axis of classes or quantiles come as rows of one element.
#include "ops/rows.cuh"

typedef unsigned long long Count;

__device__ inline void add_from_warp(Count* total, Count own) {
    own = group_sum(own, 32);
    if (threadIdx.x % 32 == 0 && own) atomicAdd(total, own);
}

__device__ inline Rank rank_in(const Rows& array, long long i) { return rank_at(row_at(array, i), array.type); }
__device__ inline double value_in(const Rows& array, long long i) { return load_any(row_at(array, i), array.type); }

// `lanes` threads count the classes that come before a row's label.
extern "C" __global__ void count_hits(
    const Rows scores, const Rows labels, long long k, int lanes, unsigned long long* hits) {
    long long number = thread_number() / lanes, ahead = 0;
    double label = number < scores.count ? value_in(labels, number) : -1;
    bool known = label >= 0 && label < scores.length && label == (long long)label;
    int lane = threadIdx.x % lanes;
    if (known) {
        const char* row = row_at(scores, number);
        Place own = place_at(scores, row, (long long)label);
        for (long long i = lane; i < scores.length; i += lanes) ahead += place_at(scores, row, i).precedes(own);
    }
    ahead = group_sum(ahead, lanes);
    add_from_warp(hits, known && lane == 0 && ahead < k);
}

extern "C" __global__ void share_of(const unsigned long long* hits, long long samples, float* share) {
    *share = (double)*hits / samples;
}

// `counts` is in the order of `Counts`.
extern "C" __global__ void count_outcomes(
    const Rows logits, const Rows labels, const Rows ignore, unsigned long long* counts) {
    Count positives_correct = 0, positives = 0, negatives_correct = 0, negatives = 0;
    for (long long i = thread_number(); i < logits.count; i += (long long)gridDim.x * THREADS) {
        if (ignore.data && rank_in(ignore, i) != rank_of_zero(ignore.type)) continue;
        bool predicted = rank_in(logits, i) >= rank_of_zero(logits.type);
        if (rank_in(labels, i) > rank_of_zero(labels.type)) positives++, positives_correct += predicted;
        else negatives++, negatives_correct += !predicted;
    }
    add_from_warp(counts, positives_correct);
    add_from_warp(counts + 1, positives);
    add_from_warp(counts + 2, negatives_correct);
    add_from_warp(counts + 3, negatives);
}

__device__ inline void store_real(void* array, long long i, int bytes, double value) {
    if (bytes == 8) ((double*)array)[i] = value;
    else ((float*)array)[i] = value;
}

// `blocks` blocks for each quantile, and as many after them for the sizes of the targets. Each warp leaves a sum of
// its own, since atomics would round differently from run to run.
extern "C" __global__ void pinball_parts(
    const Rows predicted, const Rows target, const Rows quantiles, int blocks, double* sums, void* gradient,
    int bytes) {
    long long column = blockIdx.x / blocks, threads = (long long)blocks * THREADS;
    bool sizes = column == predicted.length;
    double quantile = sizes ? 0 : value_in(quantiles, column), sum = 0;
    if (!(quantile >= 0 && quantile <= 1)) quantile = __uint_as_float(0x7fc00000u);  // a kernel cannot raise
    for (long long i = thread_number() % threads; i < target.count; i += threads) {
        if (sizes) {
            sum += fabs(value_in(target, i));
            continue;
        }
        double error = value_in(target, i) - load_any(row_at(predicted, i) + column * predicted.step, predicted.type);
        double slope = error > 0 ? -quantile : error < 0 ? 1 - quantile : error;
        sum += (error > 0 ? quantile : quantile - 1) * error;
        store_real(gradient, i * predicted.length + column, bytes, slope / target.count);
    }
    sum = group_sum(sum, 32);
    if (threadIdx.x % 32 == 0) sums[thread_number() / 32] = sum;
}

__device__ inline double warp_total(const double* values, int count) {
    double sum = 0;
    for (int i = threadIdx.x; i < count; i += 32) sum += values[i];
    return group_sum(sum, 32);
}

// One warp.
extern "C" __global__ void pinball_merge(
    const double* sums, int blocks, long long columns, long long samples, void* loss, void* risks, int bytes) {
    int warps = blocks * (THREADS / 32);
    double size = warp_total(sums + columns * warps, warps), total = 0;
    for (long long column = 0; column < columns; column++) {
        double sum = warp_total(sums + column * warps, warps);
        total += sum;
        if (threadIdx.x == 0) store_real(risks, column, bytes, sum == 0 ? 0 : 2 * sum / size);
    }
    if (threadIdx.x == 0) store_real(loss, 0, bytes, total / max(samples, 1ll));
}
