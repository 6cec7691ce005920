// Resizes, pads, swaps channels and normalises a batch of BGR images: one thread for each pixel of the input.
// The arithmetic is fixed-point like OpenCV's, so that the CPU path is at most one grey level away.

constexpr int PREPROCESS_THREADS = 256;
constexpr int WEIGHT_ONE = 2048;

// Mirrored by SOURCE in staging.py.
struct Source {
    long long start;  // of its pixels, in bytes from the first Source
    double step_x;  // source pixels for each resized one
    double step_y;
    int width;
    int height;
    int resized_width;
    int resized_height;
    int left;
    int top;
};

// Mirrored by CANVAS in staging.py.
struct Canvas {
    const Source* images;
    const char* tables;  // for each channel, the values of the 256 grey levels
    char* tensor;
    int width;
    int height;
    int channels;
    int channels_last;
    int value_bytes;
    int rgb;
    int pad;
};

// Two neighbouring source pixels, and the share of the second.
struct Taps { int first, second, weight; };

__device__ inline Taps taps_for(int place, double step, int size) {
    float centre = (float)((place + 0.5) * step - 0.5), below = floorf(centre);
    int first = (int)below;
    return {max(0, min(first, size - 1)), min(first + 1, size - 1), (int)rintf((centre - below) * WEIGHT_ONE)};
}

__device__ inline int blend_row(const unsigned char* row, Taps x) {
    return (row[3ll * x.first] * (WEIGHT_ONE - x.weight) + row[3ll * x.second] * x.weight) >> 4;
}

__device__ inline int blend(const unsigned char* plane, int width, Taps x, Taps y) {
    int upper = blend_row(plane + 3ll * width * y.first, x), lower = blend_row(plane + 3ll * width * y.second, x);
    return ((upper * (WEIGHT_ONE - y.weight) >> 16) + (lower * y.weight >> 16) + 2) >> 2;
}

template <class Bits> __device__ inline void move(const Canvas& canvas, long long to, int from) {
    ((Bits*)canvas.tensor)[to] = ((const Bits*)canvas.tables)[from];
}

// Only bits are moved, so the tensor's type matters by its size alone.
__device__ inline void write_level(const Canvas& canvas, long long pixel, int channel, int level) {
    long long area = (long long)canvas.width * canvas.height;
    long long to = blockIdx.y * area * canvas.channels;
    to += canvas.channels_last ? pixel * canvas.channels + channel : channel * area + pixel;
    int from = 256 * channel + level;
    if (canvas.value_bytes == 4) move<unsigned>(canvas, to, from);
    else if (canvas.value_bytes == 2) move<unsigned short>(canvas, to, from);
    else if (canvas.value_bytes == 1) move<unsigned char>(canvas, to, from);
    else move<unsigned long long>(canvas, to, from);
}

extern "C" __global__ void __launch_bounds__(PREPROCESS_THREADS) preprocess(const Canvas canvas) {
    unsigned pixel = blockIdx.x * PREPROCESS_THREADS + threadIdx.x;
    if (pixel >= (unsigned)canvas.width * canvas.height) return;
    const Source image = canvas.images[blockIdx.y];
    int x = (int)(pixel % canvas.width) - image.left, y = (int)(pixel / canvas.width) - image.top;
    int blue = canvas.pad, green = canvas.pad, red = canvas.pad;
    if (x >= 0 && x < image.resized_width && y >= 0 && y < image.resized_height) {
        const unsigned char* source = (const unsigned char*)canvas.images + image.start;
        Taps across = taps_for(x, image.step_x, image.width), down = taps_for(y, image.step_y, image.height);
        blue = blend(source, image.width, across, down);
        green = blend(source + 1, image.width, across, down);
        red = blend(source + 2, image.width, across, down);
    }
    if (canvas.channels == 1) {
        write_level(canvas, pixel, 0, (blue * 3735 + green * 19235 + red * 9798 + 16384) >> 15);  // BT.601
    } else {
        write_level(canvas, pixel, 0, canvas.rgb ? red : blue);
        write_level(canvas, pixel, 1, green);
        write_level(canvas, pixel, 2, canvas.rgb ? blue : red);
    }
}
