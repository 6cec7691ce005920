// Tracing masks, a block for each. The contract is in postprocessing/windows.py.
#include "ops/view.cuh"

constexpr int TRACE_THREADS = 256;
constexpr int PLACE_BITS = 40;  // an edge is its window's number, then its place in the image

struct Window {
    double step_x, step_y, start_x, start_y;
    int image, row, image_height, left, top, right, bottom;
    int cell_x, cell_y, cells_across, cells_down, workspace;
};

// Mirrored by TRACING in masks.py.
struct Tracing {
    View extras;
    View prototypes;  // of the first image
    long long image_stride;
    const Window* windows;
    float* logits;
    unsigned long long* edges;  // their count, which goes on past `room`, and then the edges in any order
    long long room;
    int channels;
};

__device__ inline void append_edge(const Tracing& job, const Window& window, int x, int y) {
    unsigned long long at = atomicAdd(job.edges, 1ull), place = (unsigned long long)x * window.image_height + y;
    if (at < (unsigned long long)job.room) job.edges[1 + at] = (unsigned long long)blockIdx.x << PLACE_BITS | place;
}

extern "C" __global__ void __launch_bounds__(TRACE_THREADS) trace(const Tracing job) {
    const Window window = job.windows[blockIdx.x];
    const int across = window.cells_across;
    float* logits = job.logits + window.workspace;
    View prototypes = job.prototypes;
    prototypes.data += window.image * job.image_stride;
    for (int cell = threadIdx.x; cell < across * window.cells_down; cell += TRACE_THREADS) {
        int x = window.cell_x + cell % across, y = window.cell_y + cell / across;
        double sum = 0;
        for (int channel = 0; channel < job.channels; channel++) {
            double weight = element32(job.extras, window.image, window.row, channel);
            sum += weight * element32(prototypes, channel, y, x);
        }
        logits[cell] = is_finite((float)sum) ? (float)sum : 0;
    }
    __syncthreads();

    for (int x = window.left + threadIdx.x; x < window.right; x += TRACE_THREADS) {
        double place = fmin(fmax(x * window.step_x + window.start_x, 0.0), across - 1.0), upper = 0;
        int before = (int)place, after = min(before + 1, across - 1);
        float share = (float)(place - before);
        for (int row = 0; row < window.cells_down; row++) {
            double lower = logits[row * across + before] * (1 - share) + logits[row * across + after] * share;
            if ((upper > 0) != (lower > 0)) {
                double y = row ? ceil((row - 1 + upper / (upper - lower) - window.start_y) / window.step_y) : 0;
                append_edge(job, window, x, (int)fmin(fmax(y, (double)window.top), (double)window.bottom));
            }
            upper = lower;
        }
        if (upper > 0) append_edge(job, window, x, window.bottom);
    }
}
