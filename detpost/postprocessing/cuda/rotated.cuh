// The twin of shapes/rotated.py, operation for operation.
#include "postprocessing/cuda/job.cuh"

struct Corners { float x[4], y[4]; };

__device__ inline void cos_and_sin(double angle, double& cosine, double& sine) {
    constexpr double PI = 3.141592653589793;
    double turns = angle / (2 * PI), quarter = (turns - rint(turns)) * (PI / 2), square = quarter * quarter;
    cosine = sine = 1;
#pragma unroll 1
    for (int power = 14; power > 0; power -= 2) {
        cosine = 1 - cosine * square / (power * (power - 1)), sine = 1 - sine * square / (power * (power + 1));
    }
    sine *= quarter;
    for (int doubling = 0; doubling < 2; doubling++) {
        double doubled = cosine * cosine - sine * sine;
        sine = 2 * sine * cosine, cosine = doubled;
    }
}

__device__ inline Corners corners_of(const Job& job, int image, int row) {
    double cosine, sine;
    cos_and_sin(element32(job.extras, image, row, 0), cosine, sine);
    float x = element32(job.boxes, image, row, 0), y = element32(job.boxes, image, row, 1);
    float half_width = element32(job.boxes, image, row, 2) * 0.5f;
    float half_height = element32(job.boxes, image, row, 3) * 0.5f;
    float along_x = half_width * (float)cosine, along_y = half_width * (float)sine;
    float across_x = half_height * -(float)sine, across_y = half_height * (float)cosine;
    return {
        {x - along_x - across_x, x + along_x - across_x, x + along_x + across_x, x - along_x + across_x},
        {y - along_y - across_y, y + along_y - across_y, y + along_y + across_y, y - along_y + across_y},
    };
}

__device__ inline Box upright_around(const Corners& c) {
    Box box = {c.x[0], c.y[0], c.x[0], c.y[0]};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (!is_finite(c.x[i]) || !is_finite(c.y[i])) return {infinity(), 0, 0, 0};  // fminf would hide a NaN
        box = {fminf(box.left, c.x[i]), fminf(box.top, c.y[i]), fmaxf(box.right, c.x[i]), fmaxf(box.bottom, c.y[i])};
    }
    return box;
}

__device__ inline double within_one(double value) { return fmin(fmax(value, 0.0), 1.0); }

__device__ inline double area_left_of(double x0, double y0, double x1, double y1) {
    double start = within_one(y0), end = within_one(y1), slope = (x1 - x0) / (y1 - y0);
    if (start == end) return 0;
    double first = x0 + (start - y0) * slope, second = x0 + (end - y0) * slope;
    double low = fmin(first, second), high = fmax(first, second), enters = within_one(low), leaves = within_one(high);
    double summed = (leaves - enters) * (enters + leaves) * 0.5 + (fmax(high, 1.0) - fmax(low, 1.0));
    return (high > low ? summed / (high - low) : enters) * (end - start);
}

__device__ inline bool rotated_overlaps(const Corners& a, const Corners& b, float threshold) {
    double first_x = (double)b.x[1] - b.x[0], first_y = (double)b.y[1] - b.y[0];
    double second_x = (double)b.x[3] - b.x[0], second_y = (double)b.y[3] - b.y[0];
    double area = first_x * second_y - first_y * second_x, x[4], y[4], parts = 0;
    if (area == 0) return false;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        double point_x = (double)a.x[i] - b.x[0], point_y = (double)a.y[i] - b.y[0];
        x[i] = (point_x * second_y - point_y * second_x) / area, y[i] = (first_x * point_y - first_y * point_x) / area;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) parts += area_left_of(x[i], y[i], x[(i + 1) % 4], y[(i + 1) % 4]);
    double shared = fabs(parts * area);
    double own = ((double)a.x[1] - a.x[0]) * ((double)a.y[3] - a.y[0])
        - ((double)a.y[1] - a.y[0]) * ((double)a.x[3] - a.x[0]);
    return fmin(shared / (fabs(own) + fabs(area) - shared), 1.0) > threshold;
}
