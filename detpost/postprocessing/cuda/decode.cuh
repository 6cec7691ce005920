// The box codings of core/candidates.py.
#include "postprocessing/cuda/rotated.cuh"

__device__ inline float expected_distance(const Job& job, int image, int row, int side) {
    int first = side * job.bins;
    float top = -infinity();
    for (int bin = 0; bin < job.bins; bin++) top = fmaxf(top, element32(job.boxes, image, row, first + bin));
    double total = 0, weighted = 0;
    for (int bin = 0; bin < job.bins; bin++) {
        double weight = exp((double)element32(job.boxes, image, row, first + bin) - top);
        total += weight;
        weighted += weight * bin;
    }
    return (float)(weighted / total);
}

__device__ inline Box from_centre(float x, float y, float width, float height) {
    return {x - width * 0.5f, y - height * 0.5f, x + width * 0.5f, y + height * 0.5f};
}

__device__ inline Box decode(const Job& job, int image, int row) {
    if (EXTRAS && job.coding == ROTATED) return upright_around(corners_of(job, image, row));
    float v[4];
#pragma unroll
    for (int side = 0; side < 4; side++) {
        int column = side ^ job.y_first;
        v[side] = job.bins > 1 ? expected_distance(job, image, row, column) : element32(job.boxes, image, row, column);
    }
    switch (job.coding) {
        case XYXY: return {v[0], v[1], v[2], v[3]};
        case YXYX: return {v[1], v[0], v[3], v[2]};
        case XYWH: return {v[0], v[1], v[0] + v[2], v[1] + v[3]};
        case CXCYWH: return from_centre(v[0], v[1], v[2], v[3]);
    }
    const float* prior = job.priors + 5ll * row;
    float x = prior[0], y = prior[1], width = prior[2], height = prior[3], stride = prior[4];
    if (job.coding == DISTRIBUTION) return {x - v[0] * width, y - v[1] * height, x + v[2] * width, y + v[3] * height};
    if (job.coding == OFFSET) return from_centre(v[0] * width + x, v[1] * height + y, v[2] * width, v[3] * height);
    if (job.coding == TANH) {
        float across = (float)tanh((double)v[0]), down = (float)tanh((double)v[1]);
        return from_centre(across * stride + x, down * stride + y, sigmoid(v[2]) * width, sigmoid(v[3]) * height);
    }
    if (job.coding == ANCHOR || job.coding == ANCHOR_EXP) {
        float s[4];
#pragma unroll
        for (int side = 0; side < 4; side++) s[side] = with_sigmoid(job) ? sigmoid(v[side]) : v[side];
        if (job.coding == ANCHOR_EXP) {
            float wide = (float)exp((double)v[2]), high = (float)exp((double)v[3]);
            return from_centre(s[0] * stride + x, s[1] * stride + y, wide * width, high * height);
        }
        return from_centre(
            (s[0] * 2 - 0.5f) * stride + x,
            (s[1] * 2 - 0.5f) * stride + y,
            (s[2] * 2) * (s[2] * 2) * width,
            (s[3] * 2) * (s[3] * 2) * height);
    }
    return from_centre(
        v[0] * job.variances[0] * width + x,
        v[1] * job.variances[0] * height + y,
        (float)exp((double)(v[2] * job.variances[1])) * width,
        (float)exp((double)(v[3] * job.variances[1])) * height);
}

__device__ inline bool is_finite(const Box& box) {
    return is_finite(box.left) && is_finite(box.top) && is_finite(box.right) && is_finite(box.bottom);
}
