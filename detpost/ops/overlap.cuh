struct __align__(16) Box { float left, top, right, bottom; };

// Whether intersection over union is above a threshold of zero or more, rounded exactly as NumPy's float32 does.
__device__ inline bool overlaps(const Box& a, const Box& b, float threshold) {
    float width = fminf(a.right, b.right) - fmaxf(a.left, b.left);
    float height = fminf(a.bottom, b.bottom) - fmaxf(a.top, b.top);
    if (width <= 0 || height <= 0) return false;
    float shared = width * height;
    float areas = (a.right - a.left) * (a.bottom - a.top) + (b.right - b.left) * (b.bottom - b.top);
    return shared / (areas - shared) > threshold;
}
