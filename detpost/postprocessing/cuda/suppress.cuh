// Steps 6 to 8 of the contract. One block visits an image's entries best first, a tile of 64 at a time:
// all threads compare the tile with itself and with what is kept, then one warp settles it from the bit masks.
#include "ops/sort.cuh"
#include "postprocessing/cuda/rotated.cuh"

constexpr int SUPPRESS_THREADS = 512;
constexpr int TILE = 64;
constexpr int TEAM = SUPPRESS_THREADS / TILE;  // threads for each entry of a tile
constexpr int NEARBY = 384;  // kept entries that also stay in shared memory, which ends at 48 KiB
constexpr int HEADER = 3;  // a result starts with boxes, capped and invalid

typedef unsigned long long TileMask;

// One image's stretch of each array.
struct Image {
    int index;
    Row* rows;
    Entry* kept;
    Index* pending;  // slots whose further labels are still to be found
    int* result;
};

struct Visit {
    Key keys[ROUND];
    Box boxes[ROUND];
    Entry entries[ROUND];
    bool has_more_labels[ROUND];
    Box kept_boxes[NEARBY];
    Entry kept_entries[NEARBY];
    TileMask rivals[TILE];  // earlier entries of the tile that suppress this one if they are kept
    TileMask siblings[TILE];  // earlier entries of the tile with the same row
    int kept_siblings[TILE];  // from earlier tiles; -1 if the entry is already suppressed
    int kept_count, box_count, pending_count;
    bool ended, capped;
};

__device__ inline int* slot_of(const Job& job, const Image& image, int slot) {
    return image.result + HEADER + (long long)slot * slot_width(job);
}

__device__ inline void write_label(const Job& job, int* slot, int place, int class_id, float score) {
    slot[4 + place] = class_id;
    slot[4 + job.labels + place] = __float_as_uint(score);
}

__device__ inline void load_round(const Job& job, const Image& image, Visit& visit, int count) {
    for (int i = threadIdx.x; i < count; i += SUPPRESS_THREADS) {
        unsigned index = key_index(visit.keys[i]);
        int row = index / job.class_count, column = index % job.class_count;
        visit.boxes[i] = image.rows[row].box;
        visit.entries[i] = {(Index)row, (Index)(job.class_ids.data ? image.rows[row].class_id : column)};
        visit.has_more_labels[i] = image.rows[row].has_more_labels;
    }
}

__device__ inline void compare_tile(const Job& job, const Image& image, Visit& visit, int start, int size) {
    int own = threadIdx.x / TEAM, lane = threadIdx.x % TEAM;
    TileMask rivals = 0, siblings = 0;
    int kept_siblings = 0;
    bool suppressed = false;
    if (own < size && (job.nms || job.multi_label)) {
        Entry entry = visit.entries[start + own];
        Box box = visit.boxes[start + own];
        auto competes = [&](Entry other) { return job.nms && (job.agnostic || other.class_id == entry.class_id); };
        auto suppresses = [&](const Box& better, int row) {
            if (!EXTRAS || job.coding != ROTATED) return overlaps(better, box, job.iou);
            return overlaps(better, box, 0)
                && rotated_overlaps(corners_of(job, image.index, row), corners_of(job, image.index, entry.row), job.iou);
        };
        for (int i = lane; i < visit.kept_count && !suppressed; i += TEAM) {
            Entry other = i < NEARBY ? visit.kept_entries[i] : image.kept[i];
            if (other.row == entry.row) {
                kept_siblings++;
            } else if (competes(other)) {
                Box kept_box = i < NEARBY ? visit.kept_boxes[i] : image.rows[other.row].box;
                suppressed = suppresses(kept_box, other.row);
            }
        }
        for (int i = lane; i < own; i += TEAM) {
            Entry other = visit.entries[start + i];
            if (other.row == entry.row) siblings |= 1ull << i;
            else if (competes(other) && suppresses(visit.boxes[start + i], other.row)) rivals |= 1ull << i;
        }
    }
    suppressed = __ballot_sync(WARP, suppressed) >> (threadIdx.x % 32 - lane) & ((1 << TEAM) - 1);
    rivals = group_sum(rivals, TEAM);  // the lanes' bits are distinct
    if (job.multi_label) siblings = group_sum(siblings, TEAM), kept_siblings = group_sum(kept_siblings, TEAM);
    if (lane == 0) {
        visit.rivals[own] = rivals;
        visit.siblings[own] = siblings;
        visit.kept_siblings[own] = suppressed || own >= size ? -1 : kept_siblings;
    }
}

__device__ inline void remember(const Image& image, Visit& visit, int at, int number) {
    image.kept[number] = visit.entries[at];
    if (number < NEARBY) visit.kept_entries[number] = visit.entries[at], visit.kept_boxes[number] = visit.boxes[at];
}

__device__ inline void open_slot(const Job& job, const Image& image, Visit& visit, int at, int slot) {
    int* out = slot_of(job, image, slot);
    Box box = visit.boxes[at];
    out[0] = __float_as_uint(box.left), out[1] = __float_as_uint(box.top);
    out[2] = __float_as_uint(box.right), out[3] = __float_as_uint(box.bottom);
    write_label(job, out, 0, visit.entries[at].class_id, key_value(visit.keys[at]));
    for (int place = 1; place < job.labels; place++) write_label(job, out, place, -1, 0);
    if (EXTRAS) out[4 + 2 * job.labels] = visit.entries[at].row;
    if (job.multi_label) image.rows[visit.entries[at].row].slot = slot;
    else if (job.labels > 1 && visit.has_more_labels[at]) image.pending[atomicAdd(&visit.pending_count, 1)] = slot;
}

// Run by the first warp, over each half of the tile in turn.
__device__ inline void settle_tile(const Job& job, const Image& image, Visit& visit, int start, int size) {
    int lane = threadIdx.x, kept_count = visit.kept_count, box_count = visit.box_count;
    unsigned before = (1u << lane) - 1, overflow = 0;
    TileMask kept = 0;
    for (int half = 0; half < size && !overflow; half += 32) {
        int own = half + lane, at = start + own;
        // A verdict depends only on earlier lanes, so the one stable vote is the greedy result.
        // Reaching it takes as many turns as the longest chain of overlaps.
        bool alive = visit.kept_siblings[own] >= 0;
        unsigned survivors = 0, previous;
        do {
            previous = survivors;
            survivors = __ballot_sync(WARP, alive && !(visit.rivals[own] & (kept | (TileMask)previous << half)));
        } while (survivors != previous);
        kept |= (TileMask)survivors << half;

        int place = visit.kept_siblings[own] + __popcll(visit.siblings[own] & kept);
        bool opens = (survivors >> lane & 1) && place == 0;
        unsigned openers = __ballot_sync(WARP, opens);
        int slot = box_count + __popc(openers & before);
        overflow = __ballot_sync(WARP, opens && slot == job.slots);
        if (overflow >> lane & 1) visit.ended = true, visit.capped = key_value(visit.keys[at]) > job.conf;
        survivors &= overflow - 1;  // at most one bit is set, and none leaves all survivors

        bool keeps = survivors >> lane & 1;
        if (keeps) remember(image, visit, at, kept_count + __popc(survivors & before));
        if (keeps && opens) open_slot(job, image, visit, at, slot);
        __syncwarp();
        if (keeps && !opens && place < job.labels && key_value(visit.keys[at]) > job.conf) {
            Entry entry = visit.entries[at];
            int* out = slot_of(job, image, image.rows[entry.row].slot);
            write_label(job, out, place, entry.class_id, key_value(visit.keys[at]));
        }
        kept_count += __popc(survivors);
        box_count += __popc(survivors & openers);
    }
    if (lane == 0) visit.kept_count = kept_count, visit.box_count = box_count;
}

// Run by one warp. Without multi_label, a slot's number is also its entry's.
__device__ inline void add_further_labels(const Job& job, const Image& image, int slot) {
    Entry first = image.kept[slot];
    Scorer scorer = image.rows[first.row].scorer;
    const char* scores = address(job.scores, image.index, first.row);
    int* out = slot_of(job, image, slot);
    Key limit = ABOVE_ALL_KEYS;
    for (int place = 1; place < job.labels; place++) {
        Key best = NO_KEY;
        for (int column = threadIdx.x % 32; column < job.class_count; column += 32) {
            float score = class_score(job, scorer, scores, column, job.conf);
            Key key = make_key(score, column);
            if (score > 0 && key < limit && column != first.class_id && is_wanted(job, column)) best = max(best, key);
        }
        limit = group_max(best, 32);
        if (limit == NO_KEY) return;
        if (threadIdx.x % 32 == 0) write_label(job, out, place, key_index(limit), key_value(limit));
    }
}

__device__ inline void gather_extras(const Job& job, const Image& image, int slots) {
    bool rotated = job.coding == ROTATED;
    int tasks = rotated ? 1 : job.extra_count;  // of a slot
    for (long long i = threadIdx.x; i < (long long)slots * tasks; i += SUPPRESS_THREADS) {
        int *out = slot_of(job, image, i / tasks) + 4 + 2 * job.labels, row = out[0], column = i % tasks;
        if (!rotated) {
            out[1 + column] = __float_as_uint(element32(job.extras, image.index, row, column));
            continue;
        }
        Corners corners = corners_of(job, image.index, row);
#pragma unroll
        for (int corner = 0; corner < 4; corner++) {
            out[1 + 2 * corner] = __float_as_uint(corners.x[corner]);
            out[2 + 2 * corner] = __float_as_uint(corners.y[corner]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(SUPPRESS_THREADS, 1) suppress(const Job job) {
    __shared__ Visit visit;
    long long index = blockIdx.x;
    const Key* keys = job.keys + index * job.row_count * job.entries_per_row;
    const Image image = {
        (int)index,
        job.rows + index * job.row_count,
        job.kept + index * job.slots * job.entries_per_row,
        job.pending + index * job.slots,
        job.results + index * (HEADER + (long long)job.slots * slot_width(job)),
    };
    const Tally tally = job.tallies[index];
    if (threadIdx.x == 0) {
        visit.kept_count = visit.box_count = visit.pending_count = 0;
        visit.ended = visit.capped = false;
    }
    __syncthreads();

    Key limit = ABOVE_ALL_KEYS;
    for (unsigned left = tally.entries; left && !visit.ended;) {
        int count = next_round(keys, tally.entries, left, limit, visit.keys);
        limit = visit.keys[count - 1];
        left -= count;
        load_round(job, image, visit, count);
        __syncthreads();
        for (int start = 0; start < count && !visit.ended; start += TILE) {
            int size = min(TILE, count - start);
            compare_tile(job, image, visit, start, size);
            __syncthreads();
            if (threadIdx.x < 32) settle_tile(job, image, visit, start, size);
            __syncthreads();
        }
    }

    for (int i = threadIdx.x / 32; i < visit.pending_count; i += SUPPRESS_THREADS / 32) {
        add_further_labels(job, image, image.pending[i]);
    }
    if (EXTRAS) gather_extras(job, image, visit.box_count);
    if (threadIdx.x == 0) {
        image.result[0] = visit.box_count, image.result[1] = visit.capped, image.result[2] = tally.invalid;
        job.tallies[index] = {0, 0};  // spares the next batch a launch
    }
}
