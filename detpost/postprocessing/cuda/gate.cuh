// Steps 1 to 5 of the contract: from rows to an unordered list of keys. `job.lanes` threads share a row.
#include "postprocessing/cuda/decode.cuh"

constexpr int GATE_THREADS = 128;
constexpr int GATE_BLOCKS = 8;  // at once on a multiprocessor; aiming at more, the compiler spills registers
constexpr int LOADS_IN_FLIGHT = 16;

enum RowState { SKIPPED, BROKEN, OPEN };

// All that is decided without reading the class values.
__device__ inline RowState open_row(const Job& job, int image, int row, float& objectness, int& class_id) {
    if (row >= job.row_count) return SKIPPED;
    if (job.counts.data && row >= element(job.counts, image)) return SKIPPED;
    if (job.owners.data && element(job.owners, image, row) != image) return SKIPPED;
    double id = job.class_ids.data ? element(job.class_ids, image, row) : 0;
    if (id < 0) return SKIPPED;
    if (job.objectness.data) {
        objectness = load<SCORE_TYPE>(address(job.objectness, image, row));
        if (!is_finite(objectness)) return BROKEN;
        objectness = activated(job, objectness, 0.6);
        if (!(objectness > job.floor)) return SKIPPED;
    }
    if (!(id < 2147483648.0)) return BROKEN;
    class_id = (int)id == job.background_id ? -1 : merged_id(job, (int)id);
    return OPEN;
}

// Offer this lane's finite class values to the leader, and return whether any value was invalid.
__device__ inline bool scan_classes(const Job& job, const char* scores, int lane, Leader& leader) {
    bool invalid = false;
    for (int first = lane; first < job.class_count; first += LOADS_IN_FLIGHT * job.lanes) {
        float raw[LOADS_IN_FLIGHT];  // loading all before comparing any hides the memory's latency
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            int column = first + i * job.lanes;
            raw[i] = column < job.class_count ? raw_score(job, scores, column) : 0;
        }
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            int column = first + i * job.lanes;
            if (!is_finite(raw[i])) invalid |= !takes_logits(job) || raw[i] != -infinity();
            else if (column < job.class_count && column != job.background_column) leader.offer(raw[i], column);
        }
    }
    return invalid;
}

__device__ inline double softmax_share(const Job& job, const char* scores, int lane, float top) {
    double total = 0;
#pragma unroll 4
    for (int column = lane; column < job.class_count; column += job.lanes) {
        float raw = raw_score(job, scores, column);
        if (is_finite(raw)) total += exp((double)raw - top);
    }
    return total;
}

// Different raw values can round to one score, and then the lowest class wins.
__device__ inline int first_class_scoring(const Job& job, const char* scores, const Row& row, float score, int last) {
    int class_id = 0;
#pragma unroll 1
    while (class_id < last && class_score(job, row.scorer, scores, class_id, job.floor) != score) class_id++;
    return class_id;
}

// The list has room for every entry, so the order of arrival decides nothing.
__device__ inline void append(const Job& job, int image, int row, int column, float score) {
    Key* keys = job.keys + (long long)image * job.row_count * job.entries_per_row;
    keys[atomicAdd(&job.tallies[image].entries, 1u)] = make_key(score, (unsigned)row * job.class_count + column);
}

extern "C" __global__ void __launch_bounds__(GATE_THREADS, GATE_BLOCKS) gate(const Job job) {
    int image = blockIdx.y, lane = threadIdx.x & (job.lanes - 1);
    int index = blockIdx.x * (GATE_THREADS / job.lanes) + threadIdx.x / job.lanes;
    Row row = {{}, {1, 0, 1}, 0, 0, 0};
    RowState state = open_row(job, image, index, row.scorer.objectness, row.class_id);
    if (!__any_sync(WARP, state != SKIPPED)) return;

    const char* scores = address(job.scores, image, index);
    Leader leader;
    bool invalid = state == BROKEN || (state == OPEN && scan_classes(job, scores, lane, leader));
    leader.merge_group(job.lanes);
    bool found = leader.index >= 0;
    if (with_softmax(job)) {
        row.scorer.top = leader.value;
        if (found && job.background_column >= 0) {
            float background = raw_score(job, scores, job.background_column);
            if (is_finite(background)) row.scorer.top = fmaxf(leader.value, background);
        }
        found = found && may_pass(job, row.scorer, leader.value, job.floor);
        row.scorer.total = group_sum(found ? softmax_share(job, scores, lane, row.scorer.top) : 0.0, job.lanes);
    }

    float score = found ? passing_score(job, row.scorer, leader.value, job.floor) : 0;
    if (score > 0 && (lane == 0 || job.multi_label)) {
        row.box = decode(job, image, index);
        bool usable = is_finite(row.box);
        auto enter = [&](int column, float value) {
            if (!is_wanted(job, job.class_ids.data ? row.class_id : column)) return;
            if (usable) append(job, image, index, column, value);
            else invalid = true;
        };
        float second = passing_score(job, row.scorer, leader.runner_up, job.floor);
        row.has_more_labels = second > job.conf;
        if (lane == 0) job.rows[(long long)image * job.row_count + index] = row;
        if (job.multi_label && second > 0) {
            for (int column = lane; column < job.class_count; column += job.lanes) {
                float value = class_score(job, row.scorer, scores, column, job.floor);
                if (value > 0) enter(column, value);
            }
        } else if (lane == 0) {
            int best = merged_id(job, leader.index);
            enter(second == score ? first_class_scoring(job, scores, row, score, best) : best, score);
        }
    }

    unsigned group = WARP >> (32 - job.lanes) << (threadIdx.x % 32 - lane);
    if ((__ballot_sync(WARP, invalid) & group) && lane == 0) atomicAdd(&job.tallies[image].invalid, 1u);
}
