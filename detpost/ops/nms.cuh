// Exact greedy NMS in one block, which visits the boxes best first, a tile of 32 at a time.
#include "ops/overlap.cuh"
#include "ops/rows.cuh"
#include "ops/sort.cuh"

constexpr int NMS_THREADS = 512;
constexpr int TEAM = NMS_THREADS / 32;  // threads for each box of a tile

struct __align__(16) Rival { Box box; Rank class_id; };

// Which lanes survive, given each one's earlier `rivals`. A verdict depends only on earlier lanes, so the one stable
// vote is the greedy result.
__device__ inline unsigned greedy_vote(bool alive, unsigned rivals) {
    unsigned survivors = 0, previous;
    do {
        previous = survivors;
        survivors = __ballot_sync(WARP, alive && !(rivals & previous));
    } while (survivors != previous);
    return survivors;
}

__device__ inline Box box_at(const View& boxes, int i) {
    return {element32(boxes, i, 0, 0), element32(boxes, i, 1, 0), element32(boxes, i, 2, 0), element32(boxes, i, 3, 0)};
}

__device__ inline bool suppresses(const Rival& better, const Rival& worse, float iou) {
    return better.class_id == worse.class_id && overlaps(better.box, worse.box, iou);
}

// `keys` and `workspace` have room for a Key and a Rival for each box. `result` gets the count, then the indices.
extern "C" __global__ void __launch_bounds__(NMS_THREADS, 1) nms(
    const View boxes, const View scores, const View class_ids, int length, float iou, unsigned long long* keys,
    void* workspace, long long* result) {
    __shared__ Key sorted[ROUND];
    __shared__ Rival visit[ROUND];
    __shared__ unsigned rivals[32], valid, kept_count;
    __shared__ bool alive[32];
    Rival* kept = (Rival*)workspace;
    if (threadIdx.x == 0) valid = kept_count = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += NMS_THREADS) {
        float score = element32(scores, i, 0, 0);
        Box box = box_at(boxes, i);
        bool finite = is_finite(box.left) && is_finite(box.top) && is_finite(box.right) && is_finite(box.bottom);
        if (score == score && finite) keys[atomicAdd(&valid, 1u)] = make_key(score, i);
    }
    __syncthreads();

    Key limit = ABOVE_ALL_KEYS;
    for (unsigned left = valid; left;) {
        int count = next_round(keys, valid, left, limit, sorted);
        limit = sorted[count - 1];
        left -= count;
        for (int i = threadIdx.x; i < count; i += NMS_THREADS) {
            int index = key_index(sorted[i]);
            visit[i] = {box_at(boxes, index), class_ids.data ? rank_at(address(class_ids, index), class_ids.type) : 0};
        }
        __syncthreads();
        for (int start = 0; start < count; start += 32) {
            int own = threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
            unsigned beaten = start + own >= count, earlier = 0;
            if (!beaten) {
                Rival box = visit[start + own];
                for (unsigned i = lane; i < kept_count && !beaten; i += TEAM) beaten = suppresses(kept[i], box, iou);
                for (int i = lane; i < own; i += TEAM) earlier |= (unsigned)suppresses(visit[start + i], box, iou) << i;
            }
            // One sum serves both: the lanes' bits are distinct, and there are only 31 earlier boxes.
            Key both = group_sum((Key)beaten << 32 | earlier, TEAM);
            if (lane == 0) alive[own] = !(both >> 32), rivals[own] = (unsigned)both;
            __syncthreads();
            if (threadIdx.x < 32) {
                unsigned me = threadIdx.x, first = kept_count, survivors = greedy_vote(alive[me], rivals[me]);
                if (survivors >> me & 1) {
                    unsigned slot = first + __popc(survivors & ((1u << me) - 1));
                    kept[slot] = visit[start + me];
                    result[1 + slot] = key_index(sorted[start + me]);
                }
                __syncwarp();
                if (me == 0) kept_count = first + __popc(survivors);
            }
            __syncthreads();
        }
    }
    if (threadIdx.x == 0) result[0] = kept_count;
}
